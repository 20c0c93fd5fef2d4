//! `braid env`: each format gives what `braid run` does.

use std::fs;

use serde_json::Value;
use testkit::{Case, cases};

use crate::layout::*;

pub fn cases() -> Vec<Case> {
    cases![
        a_shell_that_evaluates_it_loads_the_plugin,
        evaluating_it_twice_gives_what_run_does,
        saved_lines_keep_a_later_search_path,
        json_holds_what_run_sets,
        a_dockerfile_makes_its_own_links_where_it_needs_any,
    ]
}

fn shell(layout: &Layout, shell: &str, script: &str) -> std::process::Command {
    let mut command = layout.command(shell);
    command.args(["-euc", script]).arg(&layout.braid);
    command
}

fn a_shell_that_evaluates_it_loads_the_plugin() {
    for directory in [ODD, "two\nlines", "a:b"] {
        let layout = Layout::checkout(directory);
        for (name, host) in [("sh", "nccl"), ("bash", "rccl")] {
            let script = format!(r#"eval "$("$0" env)"; ./job --as {host}"#);
            layout.assert_loaded(&quietly(&mut shell(&layout, name, &script)));
        }
    }
}

fn evaluating_it_twice_gives_what_run_does() {
    let layout = Layout::checkout(ODD);
    let once = r#"eval "$("$0" env --gpu-direct)";"#;
    let scripts = [
        r#""$0" run --gpu-direct env"#,
        &format!("{once} env"),
        &format!("{once} {once} env"),
    ];
    for old in ["", "/a", ":/a::/b:", ODD] {
        let [run, once, twice] = scripts.map(|script| {
            let listing = quietly(shell(&layout, "sh", script).env("LD_LIBRARY_PATH", old));
            let mut set = variables(&listing);
            set.remove("_");
            set
        });
        assert_eq!((&once, &twice), (&run, &run));
    }
}

fn saved_lines_keep_a_later_search_path() {
    let layout = Layout::checkout("release");
    let script = r#""$0" env >saved; LD_LIBRARY_PATH=/later; . ./saved; env"#;
    let set = variables(&quietly(&mut shell(&layout, "sh", script)));
    let expected = format!("{}:/later", layout.directory().display());
    assert_eq!(set["LD_LIBRARY_PATH"], expected);
}

fn json_holds_what_run_sets() {
    let layout = Layout::install(ODD, "lib");
    let output = |arguments| quietly(layout.braid(arguments).env("LD_LIBRARY_PATH", "/a:"));
    let json: Value = serde_json::from_str(&output(&["env", "--json"])).unwrap();
    assert_eq!(json["library"].as_str(), layout.library.to_str());
    assert_eq!(json["directory"].as_str(), layout.directory().to_str());

    let mut listing = layout.command("env");
    for (name, value) in json["environment"].as_object().unwrap() {
        listing.env(name, value.as_str().unwrap());
    }
    assert_eq!(
        variables(&quietly(&mut listing)),
        variables(&output(&["run", "env"]))
    );
}

/// Between double quotes, a Dockerfile's rules are a shell's, except that it runs no commands.
fn a_dockerfile_makes_its_own_links_where_it_needs_any() {
    for (neighbour, expected_steps) in [("README", 0), ("libc.so.6", 3)] {
        let layout = Layout::install(&ODD.replace('`', ""), "lib");
        fs::write(layout.library.with_file_name(neighbour), "").unwrap();
        let dockerfile = quietly(&mut layout.braid(&["env", "--dockerfile"]));
        assert!(!layout.root.join("home/.cache").exists());

        let (mut script, mut steps) = (String::new(), 0);
        for line in dockerfile.lines() {
            match line.split_once(' ').unwrap() {
                ("ENV", assignment) => script += &format!("export {assignment}\n"),
                ("RUN", words) => {
                    let words: Vec<String> = serde_json::from_str(words).unwrap();
                    quietly(layout.command(&words[0]).args(&words[1..]));
                    steps += 1;
                }
                _ => panic!("{dockerfile}"),
            }
        }
        assert_eq!(steps, expected_steps, "{dockerfile}");
        layout.assert_loaded(&quietly(&mut shell(
            &layout,
            "sh",
            &(script + "./job --as rccl"),
        )));
    }
}
