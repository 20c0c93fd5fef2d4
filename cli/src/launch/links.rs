//! A directory for `LD_LIBRARY_PATH` that has the plugin under its names, and no other library.
//!
//! Any number of ranks may make the directory at once: each step is one atomic call with the same
//! result for every rank, and nothing is ever replaced.

use std::fs::{self, DirBuilder, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::library::{BUILT_NAME, Library, PLUGIN_NAMES};
use crate::style;

const BESIDE_LIBRARY: &str = "nccl-braid";

/// Returns such a directory. It prefers places that other hosts see wherever they see the library.
pub fn provide(library: &Library) -> Result<String> {
    let nearby = match existing(library) {
        Some(directory) => return Ok(directory),
        None if library.is_installed => String::new(),
        None => match make_beside(library) {
            Ok(directory) => return Ok(directory),
            Err(cause) => format!("{cause:#}; "),
        },
    };
    // /tmp is unsafe: the path is passed to other hosts, where any user could create it first.
    make_in_cache(library).map_err(|cause| {
        anyhow!(
            "there is no place for links to the plugin ({nearby}{cause:#}): set XDG_CACHE_HOME to \
             a directory of your own"
        )
    })
}

/// Prefers the links, since a directory such as /usr/local/lib may gain other libraries later.
pub fn existing(library: &Library) -> Option<String> {
    existing_links(library).or_else(|| own_directory(library))
}

fn own_directory(library: &Library) -> Option<String> {
    let own = &library.directory;
    let is_complete = || PLUGIN_NAMES.iter().all(|name| own.join(name).is_file());
    let is_usable = library.is_installed && is_complete() && check_nothing_else(own).is_ok();
    searchable(own).ok().filter(|_| is_usable)
}

fn existing_links(library: &Library) -> Option<String> {
    let links = beside(library).ok()?;
    let path = Path::new(&links);
    let checked = check_protected_beside(path, library).and_then(|()| check_links(path, library));
    checked.ok().map(|()| links)
}

pub fn beside(library: &Library) -> Result<String> {
    searchable(&library.directory.join(BESIDE_LIBRARY))
}

/// The target is relative, so that the links survive a move or another mount point.
pub fn target_from_beside(library: &Library) -> String {
    format!("../{}", library.name)
}

fn make_beside(library: &Library) -> Result<String> {
    let links = beside(library)?;
    let path = Path::new(&links);
    make_directory(path, 0o755)?;
    check_protected_beside(path, library)?;
    make_links(path, target_from_beside(library).as_ref(), library)?;
    Ok(links)
}

fn make_in_cache(library: &Library) -> Result<String> {
    let absolute =
        |name| Some(PathBuf::from(std::env::var_os(name)?)).filter(|it| it.is_absolute());
    let cache = absolute("XDG_CACHE_HOME")
        .or_else(|| Some(absolute("HOME")?.join(".cache")))
        .context("neither XDG_CACHE_HOME nor HOME is an absolute path")?;
    make_directory(&cache, 0o700)?;
    // A cache is often a symlink to a larger disk.
    let metadata = cache.metadata().with_context(|| format!("{cache:?}"))?;
    let is_safe = is_sticky(&metadata) && metadata.uid() == 0 || is_protected(&metadata, &[user()]);
    ensure!(is_safe, "another user could change {cache:?}");
    make_private(&cache.join(BESIDE_LIBRARY), library)
}

/// Each library has its own directory in `parent`, so jobs from two checkouts can run at once.
fn make_private(parent: &Path, library: &Library) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    library.path().hash(&mut hasher);
    let path = parent.join(format!("{:016x}", hasher.finish()));
    let links = searchable(&path)?;
    for directory in [parent, &path] {
        make_directory(directory, 0o700)?;
        check_protected(directory, &[user()])?;
    }
    make_links(&path, &library.path(), library)?;
    Ok(links)
}

/// The loader splits at two characters and expands three variables, and has no way to quote them.
fn searchable(directory: &Path) -> Result<String> {
    let special = [":", ";", "$ORIGIN", "$LIB", "$PLATFORM", "${"];
    let is_plain = |text: &&str| !special.iter().any(|it| text.contains(it));
    let text = directory.to_str().filter(is_plain);
    let printable = text.filter(|text| style::sanitize(text) == *text);
    let refusal = || format!("{directory:?} has characters that do not suit LD_LIBRARY_PATH");
    printable.map(String::from).with_context(refusal)
}

fn make_directory(path: &Path, mode: u32) -> Result<()> {
    let made = DirBuilder::new().mode(mode).create(path);
    ignore_existing(made).with_context(|| format!("cannot make {path:?}"))
}

fn make_links(directory: &Path, target: &Path, library: &Library) -> Result<()> {
    for link in PLUGIN_NAMES.map(|name| directory.join(name)) {
        ignore_existing(symlink(target, &link)).with_context(|| format!("cannot make {link:?}"))?;
    }
    check_links(directory, library)
}

fn ignore_existing(made: io::Result<()>) -> io::Result<()> {
    match made {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}

fn check_links(directory: &Path, library: &Library) -> Result<()> {
    let wanted = fs::canonicalize(library.path())?;
    for link in PLUGIN_NAMES.map(|name| directory.join(name)) {
        let leads_there = fs::canonicalize(&link).is_ok_and(|target| target == wanted);
        ensure!(leads_there, "{link:?} does not lead to {wanted:?}");
    }
    check_nothing_else(directory)
}

fn check_nothing_else(directory: &Path) -> Result<()> {
    for entry in directory.read_dir()? {
        let name = entry?.file_name();
        let name = name.to_string_lossy();
        let is_ours = PLUGIN_NAMES.contains(&&*name) || name.starts_with(BUILT_NAME);
        // From 2.21, NCCL first tries the plugin's bare name as a file.
        let is_loadable = name.starts_with("lib") && name.contains(".so") || name == "braid";
        ensure!(is_ours || !is_loadable, "{directory:?} also holds {name:?}");
    }
    Ok(())
}

/// Also trusts the library's owner, who decides what the job runs in any case.
fn check_protected_beside(directory: &Path, library: &Library) -> Result<()> {
    check_protected(directory, &[user(), 0, library.path().metadata()?.uid()])
}

fn check_protected(directory: &Path, owners: &[u32]) -> Result<()> {
    let metadata = directory.symlink_metadata()?;
    ensure!(metadata.is_dir(), "{directory:?} is not a directory");
    let is_safe = is_protected(&metadata, owners);
    ensure!(is_safe, "another user could change {directory:?}");
    Ok(())
}

fn is_protected(metadata: &Metadata, owners: &[u32]) -> bool {
    // Systems that give each user a group of the same number let that group write by default.
    let has_own_group = metadata.gid() == metadata.uid();
    let others_write = if has_own_group { 0o002 } else { 0o022 };
    owners.contains(&metadata.uid()) && metadata.mode() & others_write == 0
}

fn is_sticky(metadata: &Metadata) -> bool {
    metadata.mode() & libc::S_ISVTX != 0
}

fn user() -> u32 {
    // SAFETY: `geteuid` takes no arguments and cannot fail.
    unsafe { libc::geteuid() }
}
