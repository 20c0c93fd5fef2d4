//! The plugin is found by name, from each kind of checkout and install.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{chown, symlink};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::SystemTime;

use testkit::{Case, cases};

use crate::layout::*;

const PACKAGE: &str = "lib/python3.12/site-packages/nccl_braid";

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        a_checkout_gets_links_that_move_with_it,
        an_install_that_has_its_directory_to_itself_is_used_as_it_is,
        an_installs_neighbours_stay_off_the_search_path,
        the_latest_install_under_a_prefix_is_the_commands_own,
        a_symlink_to_the_command_leads_to_its_plugin,
        paths_that_the_loader_would_misread_still_work,
        another_braid_on_the_search_path_does_not_win,
        ranks_that_start_at_once_all_load_it,
        links_that_are_open_to_others_or_lead_elsewhere_are_passed_over,
        without_a_home_it_asks_for_a_directory,
        a_missing_plugin_is_an_error_that_names_the_fix,
    ];
    all.extend(cases![needs needs_another_user;
        a_read_only_checkout_gets_links_in_the_users_cache,
        another_users_directories_are_never_used,
    ]);
    all
}

fn a_checkout_gets_links_that_move_with_it() {
    let mut layout = Layout::checkout(ODD);
    fs::write(layout.library.with_file_name(NAMES[0]), "an old build").unwrap();
    layout.assert_loads();
    assert_eq!(layout.directory(), layout.root.join(ODD).join("nccl-braid"));

    let moved = layout.root.join("moved");
    fs::rename(layout.root.join(ODD), &moved).unwrap();
    (layout.braid, layout.library) = (moved.join("braid"), moved.join("libbraid.so"));
    layout.assert_loads();
    assert_eq!(layout.directory(), moved.join("nccl-braid"));
}

fn an_install_that_has_its_directory_to_itself_is_used_as_it_is() {
    let triplet = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let debians_pip = "lib/python3.11/dist-packages/nccl_braid";
    for lib in ["lib", "lib64", &triplet, PACKAGE, debians_pip] {
        let layout = Layout::install(ODD, lib);
        layout.assert_loads();
        assert_eq!(layout.directory(), layout.root.join(ODD).join(lib));
    }
}

fn an_installs_neighbours_stay_off_the_search_path() {
    let layout = Layout::install("usr", "lib");
    fs::write(layout.library.with_file_name("libc.so.6"), "not ours").unwrap();
    layout.assert_loads();
    assert!(layout.directory().starts_with(layout.root.join("home")));

    // Links that come with the install spare the cache.
    let shipped = layout.library.with_file_name("nccl-braid");
    fs::create_dir(&shipped).unwrap();
    for name in NAMES {
        symlink(format!("../{name}"), shipped.join(name)).unwrap();
    }
    layout.assert_loads();
    assert_eq!(layout.directory(), shipped);
}

fn the_latest_install_under_a_prefix_is_the_commands_own() {
    let layout = Layout::install("usr", PACKAGE);
    for lib in ["lib", &PACKAGE.replace("3.12", "3.9")] {
        let directory = layout.root.join("usr").join(lib);
        fs::create_dir_all(&directory).unwrap();
        let old = File::create(directory.join(NAMES[0])).unwrap();
        old.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    layout.assert_loads();
}

fn a_symlink_to_the_command_leads_to_its_plugin() {
    for mut layout in [Layout::checkout("release"), Layout::install("opt", "lib")] {
        let link = layout.root.join("home/braid");
        symlink(&layout.braid, &link).unwrap();
        layout.braid = link;
        layout.assert_loads();
    }
}

fn paths_that_the_loader_would_misread_still_work() {
    let names: [&[u8]; 6] = [b"a:b", b"a;b", b"$LIB", b"${ORIGIN}", b"\x1b[2J", b"\xff"];
    for name in names {
        Layout::checkout(OsStr::from_bytes(name)).assert_loads();
    }
    Layout::install("a:b", PACKAGE).assert_loads();
}

fn another_braid_on_the_search_path_does_not_win() {
    let (ours, other) = (Layout::checkout("new"), Layout::install("old", "lib"));
    let path = std::env::join_paths([other.directory(), ours.directory()]).unwrap();
    ours.assert_loaded(&quietly(ours.load("nccl").env("LD_LIBRARY_PATH", path)));
}

fn ranks_that_start_at_once_all_load_it() {
    for layout in [Layout::checkout("beside"), Layout::checkout("in:cache")] {
        let (gate, opener) = std::io::pipe().unwrap();
        let start = |_| {
            let script = r#"read -r _; exec "$0" run ./job --as rccl"#;
            let mut rank = layout.command("sh");
            rank.args(["-c", script]).arg(&layout.braid);
            rank.stdin(gate.try_clone().unwrap());
            rank.stdout(Stdio::piped()).stderr(Stdio::piped());
            rank.spawn().unwrap()
        };
        let ranks: Vec<_> = (0..24).map(start).collect();
        drop(opener);
        for rank in ranks {
            let (_, stdout, stderr) = parts(rank.wait_with_output().unwrap());
            assert_eq!(stderr, "");
            layout.assert_loaded(&stdout);
        }
        let cached = layout.root.join("home/.cache").exists();
        assert_eq!(cached, layout.library.ends_with("in:cache/libbraid.so"));
    }
}

fn links_that_are_open_to_others_or_lead_elsewhere_are_passed_over() {
    let spoilers: [fn(&std::path::Path); 4] = [
        |links| set_mode(links, 0o777),
        |links| fs::write(links.join("libz.so.1"), "").unwrap(),
        |links| {
            fs::remove_file(links.join(NAMES[1])).unwrap();
            symlink("/dev/null", links.join(NAMES[1])).unwrap();
        },
        |links| {
            fs::rename(links, links.with_file_name("elsewhere")).unwrap();
            symlink("elsewhere", links).unwrap();
        },
    ];
    for spoil in spoilers {
        let layout = Layout::checkout("release");
        spoil(&layout.directory());
        assert!(layout.directory().starts_with(layout.root.join("home")));
        layout.assert_loads();
    }
}

fn without_a_home_it_asks_for_a_directory() {
    let layout = Layout::checkout("a:b");
    let (status, _, stderr) = outcome(layout.load("nccl").env_remove("HOME"));
    assert_eq!(status, Some(1));
    assert!(stderr.contains("set XDG_CACHE_HOME"), "{stderr}");

    let mut advised = layout.load("nccl");
    advised.env_remove("HOME");
    advised.env("XDG_CACHE_HOME", layout.root.join("cache"));
    layout.assert_loaded(&quietly(&mut advised));
}

fn a_missing_plugin_is_an_error_that_names_the_fix() {
    let layout = Layout::checkout("copied");
    // A directory that is not called bin has no prefix, so this could be anybody's.
    place(&layout.library, &layout.root.join("lib").join(NAMES[0]));
    fs::remove_file(&layout.library).unwrap();
    for arguments in [&["run", "echo", "started"][..], &["env"]] {
        let (status, stdout, stderr) = outcome(&mut layout.braid(arguments));
        assert_eq!((status, &*stdout), (Some(1), ""));
        assert!(stderr.contains("cargo build --release"), "{stderr}");
    }
}

fn a_read_only_checkout_gets_links_in_the_users_cache() {
    let layout = Layout::checkout(ODD);
    chown(layout.root.join("home"), Some(NOBODY), Some(NOBODY)).unwrap();
    layout.assert_loaded(&quietly(layout.load("nccl").uid(NOBODY).gid(NOBODY)));
    assert!(layout.root.join("home/.cache/nccl-braid").is_dir());

    // The owner's links serve everybody.
    let links = layout.directory();
    let listing = quietly(layout.braid(&["run", "env"]).uid(NOBODY).gid(NOBODY));
    assert_eq!(
        links.to_str().unwrap(),
        variables(&listing)["LD_LIBRARY_PATH"]
    );
}

fn another_users_directories_are_never_used() {
    let layout = Layout::checkout("release");
    for planted in ["release/nccl-braid", "home/.cache"] {
        let planted = layout.root.join(planted);
        fs::create_dir(&planted).unwrap();
        chown(&planted, Some(NOBODY - 1), None).unwrap();
    }
    let (status, _, stderr) = outcome(&mut layout.load("nccl"));
    assert_eq!(status, Some(1));
    assert_eq!(stderr.matches("another user could").count(), 2, "{stderr}");
}
