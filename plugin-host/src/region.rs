//! Registered memory.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr::null_mut;

use crate::error::check;
use crate::slots::{Register, narrow};
use crate::{Buffer, Comm, Error, Result};

/// One registration on one comm.
pub struct Region {
    data: *mut u8,
    len: usize,
    mhandle: *mut c_void,
    /// Keeps the memory mapped until `deregMr`, and for ever if that is never called.
    buffer: std::mem::ManuallyDrop<Option<Buffer>>,
}

// SAFETY: NCCL registers on one thread and posts on another.
unsafe impl Send for Region {}
// SAFETY: a shared region only hands out copies of its pointers.
unsafe impl Sync for Region {}

/// One buffer of a send, receive or flush.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a> {
    pub(crate) data: *mut c_void,
    pub(crate) len: usize,
    pub(crate) tag: c_int,
    pub(crate) mhandle: *mut c_void,
    region: PhantomData<&'a Region>,
}

impl Region {
    /// Part of the region, with tag 0.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Slice<'_> {
        assert!(range.start <= range.end && range.end <= self.len);
        let data = self.data.wrapping_add(range.start);
        // SAFETY: the range lies in the registered memory.
        unsafe { Slice::from_raw(data, range.len(), self.mhandle) }
    }

    /// The whole region, with tag 0.
    pub fn all(&self) -> Slice<'_> {
        self.slice(0..self.len)
    }

    /// Whatever the plugin stored, which may be NULL.
    pub fn mhandle(&self) -> *mut c_void {
        self.mhandle
    }
}

impl Slice<'_> {
    /// No bytes, with a NULL pointer and a NULL mhandle.
    pub fn empty() -> Self {
        // SAFETY: a plugin may follow neither pointer of a zero-byte message.
        unsafe { Self::from_raw(null_mut(), 0, null_mut()) }
    }

    /// Makes a slice with tag 0 from raw arguments, which may be invalid on purpose.
    ///
    /// # Safety
    /// The plugin either refuses these arguments or may use the memory while the request lives.
    #[inline]
    pub unsafe fn from_raw(data: *mut u8, len: usize, mhandle: *mut c_void) -> Self {
        Self {
            data: data.cast(),
            len,
            tag: 0,
            mhandle,
            region: PhantomData,
        }
    }

    /// Sets the tag.
    #[inline]
    pub fn tagged(self, tag: c_int) -> Self {
        Self { tag, ..self }
    }
}

impl Comm {
    /// `regMr` of a whole buffer.
    pub fn register(&self, buffer: &Buffer) -> Result<Region> {
        let kind = buffer.pointer_type();
        // SAFETY: the region keeps the buffer mapped.
        let mut region = unsafe { self.reg_mr(buffer.as_ptr(), buffer.len(), kind) }?;
        *region.buffer = Some(buffer.clone());
        Ok(region)
    }

    /// Calls `regMr`.
    ///
    /// # Safety
    /// The memory stays valid until [`Comm::dereg_mr`].
    pub unsafe fn reg_mr(&self, data: *mut u8, len: usize, kind: c_int) -> Result<Region> {
        // SAFETY: the comm is open, and the memory stays valid until `deregMr`.
        register("regMr", data, len, |mhandle| unsafe {
            match self.slots.reg_mr {
                Register::V6(reg_mr) => reg_mr(self.raw, data.cast(), narrow(len), kind, mhandle),
                Register::V8(reg_mr) => reg_mr(self.raw, data.cast(), len, kind, mhandle),
            }
        })
    }

    /// Calls `regMrDmaBuf`. NCCL closes `fd` as soon as that returns.
    ///
    /// # Safety
    /// The memory stays valid until [`Comm::dereg_mr`].
    pub unsafe fn reg_mr_dma_buf(
        &self,
        data: *mut u8,
        len: usize,
        kind: c_int,
        offset: u64,
        fd: RawFd,
    ) -> Result<Region> {
        let (call, what) = ("regMrDmaBuf", "is NULL");
        let slot = self.slots.reg_mr_dma_buf;
        let slot = slot.ok_or(Error::Breach { call, what })?;
        // SAFETY: the comm is open, and the memory stays valid until `deregMr`.
        register(call, data, len, |mhandle| unsafe {
            slot(self.raw, data.cast(), len, kind, offset, fd, mhandle)
        })
    }

    /// Calls `deregMr`, and then unmaps the region's buffer if nothing else holds it.
    pub fn dereg_mr(&self, mut region: Region) -> Result<()> {
        // SAFETY: the registration is live, and is given up here.
        let code = unsafe { (self.slots.dereg_mr)(self.raw, region.mhandle) };
        check("deregMr", code)?;
        *region.buffer = None;
        Ok(())
    }

    /// `deregMr(comm, NULL)`, which NCCL calls after a failed set-up.
    pub fn dereg_null(&self) -> Result<()> {
        // SAFETY: plugins must take NULL here.
        let code = unsafe { (self.slots.dereg_mr)(self.raw, null_mut()) };
        check("deregMr", code)
    }
}

fn register(
    name: &'static str,
    data: *mut u8,
    len: usize,
    call: impl FnOnce(*mut *mut c_void) -> c_int,
) -> Result<Region> {
    // The output is not poisoned, since NCCL zeroes it and its Socket transport stores nothing.
    let mut mhandle = null_mut();
    check(name, call(&mut mhandle))?;
    Ok(Region {
        data,
        len,
        mhandle,
        buffer: Default::default(),
    })
}
