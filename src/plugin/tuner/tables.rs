//! `ncclTunerPlugin_v2` to `ncclTunerPlugin_v7`, which `dlsym` finds only if a profile is set.
//!
//! NCCL stops following `NCCL_CTA_POLICY_EFFICIENCY` once it has any tuner, even one that changes
//! nothing. So each symbol is a GNU indirect function: `dlsym` calls it, and returns its result,
//! which is a table or NULL. Nothing in Braid may refer to these symbols, or the loader would call
//! them before it has relocated the library.

use std::ffi::c_void;
use std::panic::catch_unwind;
use std::{env, ptr};

use nccl_plugin_abi::Name;
use nccl_plugin_abi::tuner::{V2, V3, V4, V5, V6};

use super::calls;
use crate::settings::{Profile, parse_profile};

const NAME: Name = Name(c"braid".as_ptr());

static TABLE_V2: V2 = V2 {
    name: NAME,
    init: Some(calls::init_v2),
    get_coll_info: Some(calls::get_coll_info_v2),
    destroy: Some(calls::finalize),
};

static TABLE_V3: V3 = V3 {
    name: NAME,
    init: Some(calls::init_v3),
    get_coll_info: Some(calls::get_coll_info_v3),
    destroy: Some(calls::finalize),
};

static TABLE_V4: V4 = V4 {
    name: NAME,
    init: Some(calls::init_v3),
    get_coll_info: Some(calls::get_coll_info),
    destroy: Some(calls::finalize),
};

static TABLE_V5: V5 = V5 {
    name: NAME,
    init: Some(calls::init),
    get_coll_info: Some(calls::get_coll_info),
    finalize: Some(calls::finalize),
};

static TABLE_V6: V6 = V6 {
    name: NAME,
    init: Some(calls::init),
    get_coll_info: Some(calls::get_coll_info),
    finalize: Some(calls::finalize),
    get_chunk_size: None,
};

/// Reads nothing but the environment, since NCCL keeps the outcome for the whole process.
fn has_profile() -> bool {
    let read = || parse_profile(&env::var_os("BRAID_PROFILE")?).ok();
    matches!(catch_unwind(read), Ok(Some(profile)) if profile != Profile::None)
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}

#[cfg(not(target_arch = "x86_64"))]
macro_rules! jump {
    () => {
        "b {}"
    };
}

macro_rules! export {
    ($($symbol:ident => $table:ident,)*) => {$(
        const _: () = {
            extern "C" fn resolve() -> *const c_void {
                match has_profile() {
                    true => ptr::from_ref(&$table).cast(),
                    false => ptr::null(),
                }
            }

            // Rust has no attribute for a symbol's type, and exports nothing from `global_asm!`.
            // SAFETY: the body is a tail call to a function of the same signature.
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            pub extern "C" fn $symbol() -> *const c_void {
                std::arch::naked_asm!(
                    concat!(".type ", stringify!($symbol), ", %gnu_indirect_function"),
                    jump!(),
                    sym resolve,
                )
            }
        };
    )*};
}

export! {
    ncclTunerPlugin_v2 => TABLE_V2,
    ncclTunerPlugin_v3 => TABLE_V3,
    ncclTunerPlugin_v4 => TABLE_V4,
    ncclTunerPlugin_v5 => TABLE_V5,
    ncclTunerPlugin_v6 => TABLE_V6,
    ncclTunerPlugin_v7 => TABLE_V6,
}
