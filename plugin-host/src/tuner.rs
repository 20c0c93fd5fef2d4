//! Loads and asks a tuner as NCCL does, through any table from v2 to v7.

use std::ffi::{c_int, c_void};
use std::ops::RangeInclusive;
use std::path::Path;

use nccl_plugin_abi::tuner::{self as abi, ALGORITHMS, IGNORED, Latencies, PROTOCOLS};

use crate::error::check;
use crate::{LoadError, POISON_POINTER, Result, log, plugin};

/// The versions of the table that can be loaded.
pub const VERSIONS: RangeInclusive<u32> = 2..=7;

/// NCCL's estimate for each algorithm and protocol.
pub type Costs = [[f32; PROTOCOLS]; ALGORITHMS];

/// A loaded tuner. Its library stays loaded.
#[derive(Clone, Copy)]
pub struct Tuner {
    init: Init,
    get_coll_info: GetCollInfo,
    finalize: abi::Finalize,
}

#[derive(Clone, Copy)]
enum Init {
    V2(abi::InitV2),
    V5(abi::InitV5),
}

#[derive(Clone, Copy)]
enum GetCollInfo {
    V2(abi::GetCollInfoV2),
    V3(abi::GetCollInfoV3),
    V4(abi::GetCollInfoV4),
}

/// The tuner as one communicator sees it.
pub struct Context {
    tuner: Tuner,
    context: *mut c_void,
    /// The latencies of NCCL's cost model, which are all zero before `init`.
    pub latencies: Latencies,
}

/// The outputs of `getCollInfo`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Answer {
    /// The costs. Under v2 the tuner's choice costs 0, as in NCCL.
    pub costs: Costs,
    /// 0 stands for NCCL's own count.
    pub channels: c_int,
}

impl Tuner {
    /// Returns `None` if the library does not offer that version, or a required slot is NULL.
    pub fn load(
        path: impl AsRef<Path>,
        version: u32,
    ) -> std::result::Result<Option<Self>, LoadError> {
        let library = plugin::open(path.as_ref())?.into_raw();
        let symbol = format!("ncclTunerPlugin_v{version}\0");
        // SAFETY: the library is open, and the name ends with a zero.
        let table = unsafe { libc::dlsym(library, symbol.as_ptr().cast()) };
        // SAFETY: the symbol's name gives its type.
        Ok(unsafe { Self::read(version, table) })
    }

    /// # Safety
    /// `table` is NULL, or a table of that version.
    unsafe fn read(version: u32, table: *mut c_void) -> Option<Self> {
        macro_rules! read {
            ($table:ident, $init:ident, $get_coll_info:ident, $finalize:ident) => {{
                // SAFETY: the table is NULL, or has this version's type.
                let table = unsafe { table.cast::<abi::$table>().as_ref() }?;
                Some(Self {
                    init: Init::$init(table.init?),
                    get_coll_info: GetCollInfo::$get_coll_info(table.get_coll_info?),
                    finalize: table.$finalize?,
                })
            }};
        }
        match version {
            2 => read!(V2, V2, V2, destroy),
            3 => read!(V3, V2, V3, destroy),
            4 => read!(V4, V2, V4, destroy),
            5 => read!(V5, V5, V4, finalize),
            6 | 7 => read!(V6, V5, V4, finalize),
            _ => None,
        }
    }

    /// NCCL calls this once for each communicator, after the net plugin's `init`.
    pub fn init(self, comm_id: u64, ranks: usize, nodes: usize) -> Result<Context> {
        let (mut context, mut latencies) = (POISON_POINTER, Latencies::default());
        let (logger, mut domains) = (Some(log::logger()), [1 as c_int; 3]);
        let domains = domains.as_mut_ptr().cast();
        // SAFETY: the arguments are those of this version, and outlive the call.
        let code = unsafe {
            match self.init {
                Init::V2(init) => init(ranks, nodes, logger, &mut context),
                Init::V5(init) => init(
                    &mut context,
                    comm_id,
                    ranks,
                    nodes,
                    logger,
                    domains,
                    &mut latencies,
                ),
            }
        };
        check("init", code)?;
        Ok(Context {
            tuner: self,
            context,
            latencies,
        })
    }
}

impl Context {
    /// Calls `getCollInfo`.
    pub fn ask(&self, collective: c_int, bytes: usize, mut costs: Costs) -> Result<Answer> {
        let (mut algorithm, mut protocol, mut channels) = (-1, -1, 0);
        let (context, table) = (self.context, costs.as_flattened_mut().as_mut_ptr());
        let (rows, columns) = (ALGORITHMS as c_int, PROTOCOLS as c_int);
        // SAFETY: the context is from `init`, and the outputs outlive the call.
        let code = unsafe {
            match self.tuner.get_coll_info {
                GetCollInfo::V2(get) => {
                    let (algorithm, protocol) = (&mut algorithm, &mut protocol);
                    get(
                        context,
                        collective,
                        bytes,
                        0,
                        0,
                        1,
                        algorithm,
                        protocol,
                        &mut channels,
                    )
                }
                GetCollInfo::V3(get) => get(
                    context,
                    collective,
                    bytes,
                    1,
                    table,
                    rows,
                    columns,
                    &mut channels,
                ),
                GetCollInfo::V4(get) => get(
                    context,
                    collective,
                    bytes,
                    1,
                    table,
                    rows,
                    columns,
                    0,
                    &mut channels,
                ),
            }
        };
        check("getCollInfo", code)?;
        if let (Ok(row), Ok(column)) = (usize::try_from(algorithm), usize::try_from(protocol))
            && costs[row][column] != IGNORED
        {
            costs[row][column] = 0.0;
        }
        Ok(Answer { costs, channels })
    }

    /// Calls `finalize`, which is `destroy` before v5.
    pub fn finalize(self) -> Result<()> {
        // SAFETY: the context is the one from `init`, and is given up here.
        check("finalize", unsafe { (self.tuner.finalize)(self.context) })
    }
}

impl Answer {
    /// The algorithm and the protocol that NCCL would take.
    pub fn choice(&self) -> Option<(usize, usize)> {
        let costs = self.costs.as_flattened().iter().enumerate();
        let usable = costs.filter(|(_, cost)| (0.0..f32::MAX).contains(*cost));
        let (index, _) = usable.min_by(|a, b| a.1.total_cmp(b.1))?;
        Some((index / PROTOCOLS, index % PROTOCOLS))
    }
}
