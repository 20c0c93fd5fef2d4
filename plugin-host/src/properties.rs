//! A device's properties, whichever version reported them.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

use nccl_plugin_abi::GetProperties;

use crate::error::{check, require};
use crate::slots::GetAnyProperties;
use crate::{POISON, POISON_POINTER, Result};

/// A device's properties. An `Option` is `None` where the version lacks the field, except for
/// `pci_path`, which may be NULL. A number that the plugin did not write is all [`POISON`].
#[derive(Clone, Debug, Default, PartialEq)]
#[expect(
    missing_docs,
    reason = "the fields are those of NCCL's `ncclNetProperties_t`"
)]
pub struct Properties {
    pub name: String,
    pub pci_path: Option<String>,
    pub guid: u64,
    pub ptr_support: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: Option<c_int>,
    pub net_device_version: Option<c_int>,
    pub reg_is_global: Option<c_int>,
    pub force_flush: Option<c_int>,
    /// The devices in `vProps`.
    pub members: Option<Vec<c_int>>,
    pub max_p2p_bytes: Option<usize>,
    pub max_coll_bytes: Option<usize>,
    pub max_multi_request_size: Option<c_int>,
    pub rail_id: Option<i16>,
    pub plane_id: Option<i16>,
}

const CALL: &str = "getProperties";

impl Properties {
    pub(crate) fn query(slot: &GetAnyProperties, device: c_int) -> Result<Self> {
        macro_rules! query {
            ($get:ident $(, $field:ident)* $(; $members:ident)?) => {{
                let raw = call($get, device)?;
                require(!raw.name.is_null(), CALL, "gave no name")?;
                Self {
                    name: text(raw.name)?.unwrap_or_default(),
                    pci_path: text(raw.pci_path)?,
                    guid: raw.guid,
                    ptr_support: raw.ptr_support,
                    speed: raw.speed,
                    port: raw.port,
                    latency: raw.latency,
                    max_comms: raw.max_comms,
                    max_recvs: raw.max_recvs,
                    $($field: Some(raw.$field),)*
                    $(members: raw.$members.devs.get(..raw.$members.ndevs as usize).map(Vec::from),)?
                    ..Self::default()
                }
            }};
        }
        #[allow(clippy::needless_update, reason = "only v12 has every field")]
        Ok(match *slot {
            GetAnyProperties::V6(get) => query!(get),
            GetAnyProperties::V7(get) => query!(get, net_device_type, net_device_version),
            GetAnyProperties::V8(get) => {
                query!(get, net_device_type, net_device_version, reg_is_global)
            }
            GetAnyProperties::V9(get) => query!(get, net_device_type, net_device_version,
                reg_is_global, force_flush, max_p2p_bytes, max_coll_bytes; v_props),
            GetAnyProperties::V11(get) => query!(get, net_device_type, net_device_version,
                reg_is_global, force_flush, max_p2p_bytes, max_coll_bytes,
                max_multi_request_size; v_props),
            GetAnyProperties::V12(get) => query!(get, net_device_type, net_device_version,
                reg_is_global, force_flush, max_p2p_bytes, max_coll_bytes,
                max_multi_request_size, rail_id, plane_id; v_props),
        })
    }
}

fn call<P: Copy>(get: GetProperties<P>, device: c_int) -> Result<P> {
    // The guard bytes after the struct reveal a plugin that fills in a newer version's struct.
    #[repr(C)]
    struct Guarded<P>(P, [u8; 128]);

    let mut output = MaybeUninit::<Guarded<P>>::uninit();
    // SAFETY: `P` holds numbers and raw pointers only, so any bytes make a valid one.
    let (code, Guarded(properties, guard)) = unsafe {
        output.as_mut_ptr().write_bytes(POISON, 1);
        let code = get(device, output.as_mut_ptr().cast());
        (code, output.assume_init())
    };
    require(guard == [POISON; 128], CALL, "wrote past the struct")?;
    check(CALL, code).map(|()| properties)
}

fn text(pointer: *const c_char) -> Result<Option<String>> {
    let written = !std::ptr::addr_eq(pointer, POISON_POINTER);
    require(written, CALL, "left a string unwritten")?;
    Ok((!pointer.is_null()).then(|| {
        // SAFETY: the plugin wrote it, and its strings live as long as the library.
        let text = unsafe { CStr::from_ptr(pointer) };
        text.to_string_lossy().into_owned()
    }))
}
