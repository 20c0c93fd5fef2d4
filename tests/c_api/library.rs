//! What the dynamic loader sees in the built library.

use std::collections::HashSet;
use std::path::Path;
use std::process::Command;
use testkit::paths;

use testkit::process;

fn readelf(option: &str) -> String {
    readelf_of(&paths::plugin(), &[option])
}

fn readelf_of(file: &Path, options: &[&str]) -> String {
    let mut readelf = Command::new("readelf");
    readelf.env("LC_ALL", "C").arg("--wide").args(options);
    process::run(readelf.arg(file))
}

#[test]
#[cfg_attr(sanitized, ignore = "the sanitizer pads each table")]
fn it_exports_its_tables_and_the_c_api_and_nothing_else() {
    // readelf names this type only if the linker has marked the file as GNU's, which lld does not.
    let symbols = readelf("--dyn-syms").replace("<OS specific>: 10", "IFUNC");
    let mut exported: Vec<_> = symbols
        .lines()
        .filter_map(|row| match row.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, size, kind, "GLOBAL" | "WEAK", _, section, name, ..] if section != "UND" => {
                Some(match kind {
                    "IFUNC" => format!("{name}: IFUNC"),
                    _ => format!("{name}: {kind} of {size} bytes"),
                })
            }
            _ => None,
        })
        .filter(|symbol| !symbol.starts_with("braid_"))
        .collect();
    let net = (6..=12).zip([136, 152, 152, 160, 160, 176, 176]);
    let rma = (14..=17).zip([168, 168, 176, 176]);
    let tables = net.map(|it| ("Net", it)).chain(rma.map(|it| ("Rma", it)));
    let mut expected: Vec<_> = tables
        .chain([("Gin", (11, 152))])
        .map(|(kind, (version, size))| {
            format!("nccl{kind}Plugin_v{version}: OBJECT of {size} bytes")
        })
        .chain((2..=7).map(|version| format!("ncclTunerPlugin_v{version}: IFUNC")))
        .collect();
    exported.sort();
    expected.sort();
    assert_eq!(exported, expected);
}

/// A relocation would run a tuner's resolver while the loader is still at work.
#[test]
fn nothing_refers_to_the_tuner_symbols() {
    for file in [paths::plugin(), paths::command()] {
        let relocations = readelf_of(&file, &["--relocs"]);
        assert!(relocations.contains("_RELATIVE"), "the search is blind");
        assert!(!relocations.contains("ncclTunerPlugin") && !relocations.contains("_IRELATIVE"));
    }
}

#[test]
fn it_needs_only_the_c_runtime() {
    let runtime = ["libc", "libm", "libdl", "libpthread", "librt", "libutil"];
    let dynamic = readelf("--dynamic");
    let needed: Vec<_> = dynamic
        .lines()
        .filter(|row| row.contains("(NEEDED)"))
        .filter_map(|row| Some(row.split_once('[')?.1.split_once(".so")?.0))
        .collect();
    assert!(needed.contains(&"libc"), "{dynamic}");
    for name in needed {
        let allowed = runtime.contains(&name) || name == "libgcc_s" || name.starts_with("ld-");
        assert!(allowed, "it would not load without {name}");
    }
}

#[test]
fn it_is_never_unmapped() {
    let dynamic = readelf("--dynamic");
    let mut flags = dynamic.lines().filter(|row| row.contains("(FLAGS_1)"));
    assert!(flags.any(|row| row.contains("NODELETE")), "{dynamic}");
}

#[test]
fn it_holds_nothing_of_the_commands_crates() {
    let of_library = dependencies(include_str!("../../Cargo.toml"));
    let mut crates = dependencies(include_str!("../../cli/Cargo.toml"));
    crates.retain(|name| *name != "nccl-braid" && !of_library.contains(name));
    assert!(crates.contains(&"clap"), "{crates:?}");

    let command = &paths::command();
    assert_eq!(traces(command, &crates), crates, "the search is blind");
    assert_eq!(traces(&paths::plugin(), &crates), [""; 0]);
}

fn dependencies(manifest: &str) -> Vec<&str> {
    let (_, table) = manifest.split_once("\n[dependencies]\n").unwrap();
    let entries = table.lines().take_while(|line| !line.starts_with('['));
    let entries = entries.filter(|line| !line.starts_with('#'));
    (entries.filter_map(|line| Some(line.split_once(['.', ' '])?.0))).collect()
}

/// Those of `crates` that have a symbol in `file`, or a source file, as inlined code does.
fn traces<'a>(file: &Path, crates: &[&'a str]) -> Vec<&'a str> {
    let symbols = readelf_of(file, &["--syms", "--demangle"]);
    let paths = symbols.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
    let roots = paths.filter_map(|path| Some(path.split_once("::")?.0));

    let mut grep = Command::new("grep");
    grep.env("LC_ALL", "C").arg("-aoE");
    let sources = grep.arg(r"/[a-z0-9_-]+-[0-9]+\.[0-9.]+/src").arg(file);
    let sources = String::from_utf8(sources.output().unwrap().stdout).unwrap();
    let packages = sources
        .lines()
        .filter_map(|it| Some(it[1..].rsplit_once('-')?.0));

    let found: HashSet<_> = roots.chain(packages).collect();
    let found: Vec<_> = found.iter().map(|name| name.replace('-', "_")).collect();
    // The code of a facade such as clap lies in clap_builder.
    let is_found = |name: &&str| {
        let name = name.replace('-', "_");
        found.contains(&name) || found.contains(&format!("{name}_builder"))
    };
    crates.iter().copied().filter(is_found).collect()
}
