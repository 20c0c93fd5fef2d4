//! The tuner's slots. A context is a boxed [`Policy`], or NULL for a communicator that is left as it
//! is.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use nccl_plugin_abi::tuner::{Latencies, RING};
use nccl_plugin_abi::{Logger, NcclResult, SUCCESS};

use super::policy::Policy;
use crate::plugin::{guard, guard_and_flush, output, session};
use crate::settings::Tuning;

pub unsafe extern "C" fn init(
    context: *mut *mut c_void,
    comm_id: u64,
    ranks: usize,
    nodes: usize,
    _: Option<Logger>,
    _nvlink_domains: *mut c_void,
    constants: *mut Latencies,
) -> NcclResult {
    guard_and_flush(|| {
        // SAFETY: each pointer is NULL or writable, and every version's constants begin with the
        // latencies.
        let (context, latencies) =
            unsafe { (output(context, ptr::null_mut())?, constants.as_mut()) };
        let engine = session::lock().engine_of(comm_id);
        if let Some(policy) = engine.and_then(|it| start(it.settings().tuning(), ranks, nodes)) {
            if let Some(latencies) = latencies {
                policy.add_latency(latencies);
            }
            *context = Box::into_raw(policy).cast();
        }
        Ok(())
    })
}

pub unsafe extern "C" fn init_v3(
    ranks: usize,
    nodes: usize,
    _: Option<Logger>,
    context: *mut *mut c_void,
) -> NcclResult {
    // SAFETY: `context` is NULL or writable.
    unsafe { init_legacy(ranks, nodes, context, true) }
}

pub unsafe extern "C" fn init_v2(
    ranks: usize,
    nodes: usize,
    _: Option<Logger>,
    context: *mut *mut c_void,
) -> NcclResult {
    // SAFETY: `context` is NULL or writable.
    unsafe { init_legacy(ranks, nodes, context, false) }
}

/// These versions do not name the communicator, so the process's network stands for its own. Unless
/// the host `caps_channels` at those that it has, only `NCCL_MIN_NCHANNELS` proves that they exist.
unsafe fn init_legacy(
    ranks: usize,
    nodes: usize,
    context: *mut *mut c_void,
    caps_channels: bool,
) -> NcclResult {
    guard_and_flush(|| {
        // SAFETY: `context` is NULL or writable.
        let context = unsafe { output(context, ptr::null_mut()) }?;
        let Some(engine) = session::lock().engine_in_use() else {
            return Ok(());
        };
        let settings = engine.settings();
        let is_braid =
            (settings.network.as_ref()).is_none_or(|it| it.eq_ignore_ascii_case("braid"));
        let mut tuning = settings.tuning();
        tuning.chooses_channels &= caps_channels || settings.min_channels.is_some();
        if is_braid && let Some(policy) = start(tuning, ranks, nodes) {
            *context = Box::into_raw(policy).cast();
        }
        Ok(())
    })
}

fn start(tuning: Tuning, ranks: usize, nodes: usize) -> Option<Box<Policy>> {
    let policy = Policy::new(tuning, ranks, nodes)?;
    let chooser = |is_tuner| if is_tuner { "the tuner" } else { "NCCL" };
    log::info!(
        "tuning {ranks} ranks on {nodes} nodes with the profile {}; {} chooses protocols, and {} \
         channels",
        tuning.profile,
        chooser(tuning.chooses_protocol),
        chooser(tuning.chooses_channels)
    );
    Some(Box::new(policy))
}

pub unsafe extern "C" fn get_coll_info(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    pipelined: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    // Ranks may differ in whether they have registered their buffers.
    _is_registered: c_int,
    channels: *mut c_int,
) -> NcclResult {
    // SAFETY: the pointers mean the same in v3.
    unsafe {
        get_coll_info_v3(
            context, collective, bytes, pipelined, costs, algorithms, protocols, channels,
        )
    }
}

pub unsafe extern "C" fn get_coll_info_v3(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    _pipelined: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    channels: *mut c_int,
) -> NcclResult {
    let answer = |policy: &Policy| {
        if let (Ok(rows), Ok(columns)) = (usize::try_from(algorithms), usize::try_from(protocols))
            && !costs.is_null()
        {
            // SAFETY: the host's table is writable, and has the dimensions that the host gives.
            let costs = unsafe { slice::from_raw_parts_mut(costs, rows * columns) };
            policy.adjust_costs(collective, bytes, costs, columns);
        }
        // SAFETY: `channels` is NULL or writable.
        unsafe { store(channels, policy.channels(collective, bytes)) };
    };
    // SAFETY: `context` is from `init`, and has not been finalized.
    unsafe { with_policy(context, answer) }
}

pub unsafe extern "C" fn get_coll_info_v2(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    _has_collnet: c_int,
    _has_nvls: c_int,
    _pipelined: c_int,
    algorithm: *mut c_int,
    protocol: *mut c_int,
    channels: *mut c_int,
) -> NcclResult {
    let answer = |policy: &Policy| {
        let chosen = policy.ring_protocol(collective, bytes);
        // SAFETY: each output is NULL or writable.
        unsafe {
            store(algorithm, chosen.map(|_| RING));
            store(protocol, chosen);
            store(channels, policy.channels(collective, bytes));
        }
    };
    // SAFETY: `context` is from `init`, and has not been finalized.
    unsafe { with_policy(context, answer) }
}

pub unsafe extern "C" fn finalize(context: *mut c_void) -> NcclResult {
    guard(|| {
        if !context.is_null() {
            // SAFETY: `init` boxed the policy, and the host makes no further call with it.
            drop(unsafe { Box::from_raw(context.cast::<Policy>()) });
        }
        Ok(())
    })
}

/// Always succeeds, because an error would fail the collective.
unsafe fn with_policy(context: *mut c_void, answer: impl FnOnce(&Policy)) -> NcclResult {
    // SAFETY: `context` is NULL or a live policy.
    if let Some(policy) = unsafe { context.cast::<Policy>().as_ref() } {
        let _ = catch_unwind(AssertUnwindSafe(|| answer(policy)));
    }
    SUCCESS
}

/// Without a value, the output keeps the host's own, which stands for no choice.
unsafe fn store(output: *mut c_int, value: Option<usize>) {
    if let Some(value) = value.filter(|_| !output.is_null()) {
        // SAFETY: the host's pointer is valid for the call.
        unsafe { output.write(value as c_int) };
    }
}
