//! This process's place in a check: its rank, the number of ranks, and where they meet.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};

use super::Options;
use crate::meeting::{Address, DEFAULT_PORT};

pub const MAX_RANKS: u32 = 1 << 16;
/// The variables for the rank and for the size. Launchers that run inside others come first.
const LAUNCHERS: [[&str; 2]; 5] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];

pub struct Place {
    pub rank: u32,
    pub size: u32,
    pub root: Address,
    /// A launcher may start several ranks on a host, of which only one is to measure.
    pub is_launched: bool,
}

impl Place {
    pub fn of(options: &Options) -> Result<Self> {
        let given = options.rank.zip(options.hosts);
        let (rank, size) = given.map_or_else(from_launcher, Ok)?;
        ensure!(
            size <= MAX_RANKS,
            "a check takes {MAX_RANKS} ranks at most, not {size}"
        );
        ensure!(
            rank < size,
            "there is no rank {rank} among {size}; they are numbered from 0"
        );
        let root = match &options.root {
            Some(root) => root.clone(),
            None => Address {
                host: match size {
                    1 => String::new(),
                    _ => host_of_rank_zero().context(
                        "the launcher does not tell where rank 0 runs; name that host with --root",
                    )?,
                },
                port: DEFAULT_PORT,
            },
        };
        Ok(Self {
            rank,
            size,
            root,
            is_launched: given.is_none(),
        })
    }

    /// Where rank 0 listens. Many hosts resolve their own name to loopback, so a name stands for
    /// every address.
    pub fn listening_address(&self) -> Address {
        let is_exact = self.root.host.parse::<IpAddr>().is_ok() || self.root.host == "localhost";
        Address {
            host: if is_exact {
                self.root.host.clone()
            } else {
                String::new()
            },
            port: self.root.port,
        }
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|it| !it.is_empty())
}

fn from_launcher() -> Result<(u32, u32)> {
    let is_set = |names: &[&str; 2]| names.iter().all(|name| variable(name).is_some());
    let Some(names) = LAUNCHERS.into_iter().find(is_set) else {
        bail!(
            "run this on every host: under srun, mpirun or torchrun, or with --root HOST --rank R \
             --hosts N. For this host alone, use braid doctor"
        );
    };
    let [rank, size] = names.map(|name| {
        let value = variable(name).unwrap_or_default();
        (value.parse()).with_context(|| format!("{name}={value:?} is not a number"))
    });
    Ok((rank?, size?))
}

fn host_of_rank_zero() -> Option<String> {
    // Under mpirun, Slurm's step is that of Open MPI's daemons, and lacks mpirun's own node.
    let is_mpirun = LAUNCHERS[1..4]
        .iter()
        .any(|[rank, _]| variable(rank).is_some())
        && variable("SLURM_STEP_NUM_TASKS") != variable("PMI_SIZE");
    let nodes = if is_mpirun {
        "SLURM_JOB_NODELIST"
    } else {
        "SLURM_STEP_NODELIST"
    };
    let torchrun = variable("RANK").and(variable("MASTER_ADDR"));
    let open_mpi = || variable("OMPI_COMM_WORLD_RANK").and_then(|_| ask_pmix());
    (torchrun.or_else(open_mpi)).or_else(|| variable(nodes).map(|list| first_node(&list)))
}

/// The first name in a list such as `gpu[07-09,12],login1`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    while let Some((plain, range)) = rest.split_once('[').filter(|it| !it.0.contains(',')) {
        let (range, after) = range.split_once(']').unwrap_or((range, ""));
        name += plain;
        name.extend(range.split([',', '-']).next());
        rest = after;
    }
    name + rest.split(',').next().unwrap_or_default()
}

/// Open MPI tells the hosts of other ranks only through its PMIx server.
fn ask_pmix() -> Option<String> {
    const PMIX_STRING: u16 = 3;
    #[repr(C)]
    struct Proc {
        namespace: [c_char; 256],
        rank: u32,
    }
    /// The start of `pmix_value_t`.
    #[repr(C)]
    struct Value {
        kind: u16,
        string: *const c_char,
    }
    type Init = unsafe extern "C" fn(*mut Proc, *const c_void, usize) -> c_int;
    type Get = unsafe extern "C" fn(
        &Proc,
        *const c_char,
        *const c_void,
        usize,
        &mut *const Value,
    ) -> c_int;
    type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

    // SAFETY: the types are those of the PMIx standard, the library is never unloaded, and a value's
    // string is read only if its type says that it is one.
    unsafe {
        let library = libc::dlopen(c"libpmix.so.2".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        let library = std::ptr::NonNull::new(library)?.as_ptr();
        let symbol = |name: &CStr| libc::dlsym(library, name.as_ptr());
        let init = std::mem::transmute::<*mut c_void, Option<Init>>(symbol(c"PMIx_Init"))?;
        let get = std::mem::transmute::<*mut c_void, Option<Get>>(symbol(c"PMIx_Get"))?;
        let finalize =
            std::mem::transmute::<*mut c_void, Option<Finalize>>(symbol(c"PMIx_Finalize"))?;
        let (mut process, mut value, none) = (
            std::mem::zeroed::<Proc>(),
            std::ptr::null(),
            std::ptr::null(),
        );
        if init(&mut process, none, 0) != 0 {
            return None;
        }
        process.rank = 0;
        let is_found = get(&process, c"pmix.hname".as_ptr(), none, 0, &mut value) == 0;
        let value = value
            .as_ref()
            .filter(|it| is_found && it.kind == PMIX_STRING && !it.string.is_null());
        let host = value.map(|it| CStr::from_ptr(it.string).to_string_lossy().into_owned());
        finalize(none, 0);
        host
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_node_of_slurms_lists() {
        for (list, first) in [
            ("n1", "n1"),
            ("a,b[1-2]", "a"),
            ("gpu[07-09,12],login1", "gpu07"),
            ("gpu-[3,5]", "gpu-3"),
            ("r[1-2]n[01-18]-ib,x", "r1n01-ib"),
        ] {
            assert_eq!(first_node(list), first);
        }
    }
}
