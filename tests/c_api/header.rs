//! The header against the sources, the compilers and the library.

use std::collections::BTreeSet;
use std::process::Command;
use std::{env, fs};

use testkit::c::{STRICT, cc, cxx};
use testkit::paths::{self, source};
use testkit::process::run;

#[test]
fn it_is_what_cbindgen_generates() {
    let config = cbindgen::Config::from_file(source("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let bindings = builder.with_src(source("src/api/c/mod.rs")).generate();
    let mut generated = Vec::new();
    bindings.unwrap().write(&mut generated);
    let path = source("include/braid.h");
    if env::var_os("BRAID_TEST_WRITE_HEADER").is_some() {
        // Renamed into place, since other tests are reading it.
        let draft = path.with_extension("h.new");
        fs::write(&draft, &generated).unwrap();
        fs::rename(draft, &path).unwrap();
    }
    assert!(
        fs::read(path).unwrap() == generated,
        "include/braid.h is out of date; run BRAID_TEST_WRITE_HEADER=1 cargo test --test c_api \
         header::it_is"
    );
}

#[test]
fn it_compiles_alone_as_c_and_as_cpp() {
    for (mut compiler, language, standard) in
        [(cc(), "c", "-std=c99"), (cxx(), "c++", "-std=c++11")]
    {
        run(compiler
            .args(STRICT)
            .args([standard, "-fsyntax-only", "-x", language])
            .arg(source("include/braid.h")));
    }
}

#[test]
fn it_declares_exactly_what_the_library_exports() {
    let symbols = run(Command::new("nm")
        .args(["--dynamic", "--defined-only"])
        .arg(paths::plugin()));
    let exported = symbols.split_whitespace();
    let exported: BTreeSet<_> = exported.filter(|it| it.starts_with("braid_")).collect();
    assert!(exported.contains("braid_version"), "{symbols}");
    let header = fs::read_to_string(source("include/braid.h")).unwrap();
    assert_eq!(functions_in(&header), exported);
}

/// The `braid_` functions that C code declares.
fn functions_in(code: &str) -> BTreeSet<&str> {
    let lines = code.lines().filter_map(|line| line.split("//").next());
    let heads = lines.flat_map(|line| line.rsplit('(').skip(1));
    let is_apart = |letter: char| !letter.is_alphanumeric() && letter != '_';
    let names = heads.filter_map(|head| head.rsplit(is_apart).next());
    names.filter(|name| name.starts_with("braid_")).collect()
}
