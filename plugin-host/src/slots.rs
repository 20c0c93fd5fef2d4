//! The slots of any of the seven net tables, in one struct.

use std::ffi::{CStr, c_int, c_void};
use std::sync::Mutex;

use nccl_plugin_abi::*;

pub(crate) struct Slots {
    pub version: u32,
    pub name: String,
    pub init: Init,
    pub devices: Devices,
    pub get_properties: GetAnyProperties,
    pub listen: Listen,
    pub connect: Connect,
    pub accept: Accept,
    pub reg_mr: Register,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: DeregMr,
    pub isend: Isend,
    pub irecv: Irecv,
    pub iflush: Option<Iflush>,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub finalize: Option<Finalize>,
    pub fuse: Option<Fuse>,
    /// NCCL's names of the optional slots that are not NULL.
    pub optional: Vec<&'static str>,
}

pub(crate) enum Init {
    V6(InitV6),
    V10(InitV10),
    V11(InitV11),
}

pub(crate) enum GetAnyProperties {
    V6(GetProperties<PropertiesV6>),
    V7(GetProperties<PropertiesV7>),
    V8(GetProperties<PropertiesV8>),
    V9(GetProperties<PropertiesV9>),
    V11(GetProperties<PropertiesV11>),
    V12(GetProperties<PropertiesV12>),
}

pub(crate) enum Listen {
    V6(ListenV6),
    V11(ListenV11),
}

pub(crate) enum Connect {
    V6(ConnectV6),
    V7(ConnectV7),
    V10(ConnectV10),
    V11(ConnectV11),
}

pub(crate) enum Accept {
    V6(AcceptV6),
    V7(AcceptV7),
}

pub(crate) enum Register {
    V6(RegMr<c_int>),
    V8(RegMr<usize>),
}

pub(crate) enum Isend {
    V6(IsendV6<c_int>),
    V9(IsendV6<usize>),
    V10(IsendV10),
}

pub(crate) enum Irecv {
    V6(IrecvV6<c_int>),
    V9(IrecvV6<usize>),
    V10(IrecvV10),
}

pub(crate) enum Fuse {
    V9(MakeVDevice<VDevicePropsV9>),
    V12(MakeVDevice<VDevicePropsV12>),
}

impl Slots {
    /// Leaks the slots into a static list, so that a leak checker still finds them reachable.
    pub fn keep(self) -> &'static Self {
        static KEPT: Mutex<Vec<&Slots>> = Mutex::new(Vec::new());
        let slots = &*Box::leak(Box::new(self));
        KEPT.lock().unwrap().push(slots);
        slots
    }

    /// Fails with the name of a required slot that is NULL.
    ///
    /// # Safety
    /// `table` points to the table of `version`.
    pub unsafe fn read(version: u32, table: *const c_void) -> Result<Self, &'static str> {
        macro_rules! read {
            ($table:ty: $init:ident $properties:ident $listen:ident $connect:ident $accept:ident
             $register:ident $data:ident $($fuse:ident)?, [$($slot:ident $name:literal),*] $(, $finalize:ident)?) => {{
                // SAFETY: `table` points to this version's table.
                let table = unsafe { table.cast::<$table>().read() };
                if table.name.0.is_null() {
                    return Err("name");
                }
                let optional = [
                    ("regMrDmaBuf", table.reg_mr_dma_buf.is_some()),
                    $(($name, table.$slot.is_some())),*
                ];
                Self {
                    version,
                    // SAFETY: a table's name is a C string, and this one is not NULL.
                    name: unsafe { CStr::from_ptr(table.name.0) }.to_string_lossy().into_owned(),
                    init: Init::$init(table.init.ok_or("init")?),
                    devices: table.devices.ok_or("devices")?,
                    get_properties: GetAnyProperties::$properties(
                        table.get_properties.ok_or("getProperties")?,
                    ),
                    listen: Listen::$listen(table.listen.ok_or("listen")?),
                    connect: Connect::$connect(table.connect.ok_or("connect")?),
                    accept: Accept::$accept(table.accept.ok_or("accept")?),
                    reg_mr: Register::$register(table.reg_mr.ok_or("regMr")?),
                    reg_mr_dma_buf: table.reg_mr_dma_buf,
                    dereg_mr: table.dereg_mr.ok_or("deregMr")?,
                    isend: Isend::$data(table.isend.ok_or("isend")?),
                    irecv: Irecv::$data(table.irecv.ok_or("irecv")?),
                    iflush: table.iflush,
                    test: table.test.ok_or("test")?,
                    close_send: table.close_send.ok_or("closeSend")?,
                    close_recv: table.close_recv.ok_or("closeRecv")?,
                    close_listen: table.close_listen.ok_or("closeListen")?,
                    finalize: None$(.or(Some(table.$finalize.ok_or("finalize")?)))?,
                    fuse: None$(.or(table.make_v_device.map(Fuse::$fuse)))?,
                    optional: optional.iter().filter(|slot| slot.1).map(|slot| slot.0).collect(),
                }
            }};
        }
        // Columns: init, getProperties, listen, connect, accept, regMr, isend and irecv, makeVDevice.
        Ok(match version {
            6 => read!(NetV6: V6 V6 V6 V6 V6 V6 V6, []),
            7 => read!(NetV7: V6 V7 V6 V7 V7 V6 V6,
                [get_device_mr "getDeviceMr", irecv_consumed "irecvConsumed"]),
            8 => read!(NetV8: V6 V8 V6 V7 V7 V8 V6,
                [get_device_mr "getDeviceMr", irecv_consumed "irecvConsumed"]),
            9 => read!(NetV9: V6 V9 V6 V7 V7 V8 V9 V9,
                [get_device_mr "getDeviceMr", irecv_consumed "irecvConsumed",
                 make_v_device "makeVDevice"]),
            10 => read!(NetV10: V10 V9 V6 V10 V7 V8 V10 V9,
                [get_device_mr "getDeviceMr", irecv_consumed "irecvConsumed",
                 make_v_device "makeVDevice"]),
            11 => read!(NetV11: V11 V11 V11 V11 V7 V8 V10 V9,
                [get_device_mr "getDeviceMr", irecv_consumed "irecvConsumed",
                 make_v_device "makeVDevice", set_net_attr "setNetAttr"], finalize),
            12 => read!(NetV12: V11 V12 V11 V11 V7 V8 V10 V12,
                [get_device_mr "getDeviceMr", irecv_consumed "irecvConsumed",
                 make_v_device "makeVDevice", set_net_attr "setNetAttr"], finalize),
            _ => unreachable!("only known versions are looked up"),
        })
    }
}

/// A size as the older tables take it.
#[inline]
pub(crate) fn narrow(size: usize) -> c_int {
    c_int::try_from(size).expect("this table takes sizes below 2 GiB")
}
