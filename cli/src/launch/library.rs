//! Finds the plugin library that belongs to this command.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// What NCCL and RCCL look for, given `NCCL_NET_PLUGIN=braid`.
pub const PLUGIN_NAMES: [&str; 2] = ["libnccl-net-braid.so", "librccl-net-braid.so"];
pub const BUILT_NAME: &str = "libbraid.so";

pub struct Library {
    pub directory: PathBuf,
    pub name: &'static str,
    /// Whether the library is under an install prefix, rather than beside the command.
    pub is_installed: bool,
}

impl Library {
    pub fn find() -> Result<Self> {
        // The kernel has resolved any symlink to the command.
        let command = std::env::current_exe().context("cannot find this program's own file")?;
        let bin = command.parent().unwrap_or(Path::new("/"));
        let prefix = bin.parent().filter(|_| bin.ends_with("bin"));
        let found = Self::within(bin.into(), false).or_else(|| Self::under(prefix?));
        found.with_context(|| {
            let installs = prefix.map(|prefix| {
                format!(", nor in a library directory or Python package under {prefix:?}")
            });
            format!(
                "there is no {BUILT_NAME} or {} in {bin:?}{}: build it with `cargo build --release` \
                 or install Braid again, and link to the command instead of copying it",
                PLUGIN_NAMES[0],
                installs.unwrap_or_default(),
            )
        })
    }

    pub fn path(&self) -> PathBuf {
        self.directory.join(self.name)
    }

    fn within(directory: PathBuf, is_installed: bool) -> Option<Self> {
        // In a checkout, the other names may be copies of an earlier build.
        let mut names = [BUILT_NAME, PLUGIN_NAMES[0], PLUGIN_NAMES[1]].into_iter();
        let name = names.find(|name| directory.join(name).is_file())?;
        Some(Self {
            directory,
            name,
            is_installed,
        })
    }

    fn under(prefix: &Path) -> Option<Self> {
        let plain = ["lib", "lib64"].map(|name| prefix.join(name));
        let triplets = entries_starting_with(&plain[0], std::env::consts::ARCH);
        let packages = plain
            .iter()
            .flat_map(|lib| entries_starting_with(lib, "python3"))
            .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
            // `pip install --target` puts the package beside `bin`.
            .chain([prefix.into()])
            .map(|packages| packages.join("nccl_braid"));
        let directories = plain.iter().cloned().chain(triplets).chain(packages);
        // Installs that share a prefix overwrite each other's command, so the newest library is
        // ours.
        directories
            .filter_map(|directory| Self::within(directory, true))
            .min_by_key(|library| {
                Reverse(library.path().metadata().and_then(|it| it.modified()).ok())
            })
    }
}

fn entries_starting_with(directory: &Path, start: &str) -> Vec<PathBuf> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}
