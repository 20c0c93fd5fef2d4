//! Copies with a kernel, for memory that the copy engines would reach only after its owner's work.
//!
//! A process's contexts on one GPU share their addresses. Without MPS they share the GPU by time
//! slices, so each of these copies waits for a slice.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null;

use super::bounce::Bounce;
use super::context::Entered;
use super::driver::Handle;
use super::rows::Rows;
use crate::error::Result;

const THREADS: u32 = 256;

/// A kernel function, which is valid for as long as the context that it was loaded in.
pub struct Function(Handle);

pub struct Kernel(Function);

impl Function {
    pub fn load(cuda: &Entered, ptx: &str, name: &CStr) -> Result<Self> {
        let source = CString::new(ptx).unwrap_or_default();
        let (mut module, mut function) = (0, 0);
        // SAFETY: the outputs are live variables, and the strings end in NUL.
        unsafe {
            let code = (cuda.load_module)(&raw mut module, source.as_ptr());
            cuda.check("compile the kernel that copies GPU memory", code)?;
            let code = (cuda.module_function)(&raw mut function, module, name.as_ptr());
            cuda.check("load the kernel that copies GPU memory", code)?;
        }
        Ok(Self(function))
    }

    /// # Safety
    /// The parameters are the function's, and the caller may use the memory that they name.
    pub unsafe fn launch(
        &self,
        cuda: &Entered,
        bounce: &Bounce,
        [x, y]: [u32; 2],
        parameters: &[*const c_void],
    ) -> Result<()> {
        let (stream, list) = (bounce.stream, parameters.as_ptr());
        // SAFETY: the parameters match the function, and name memory that stays valid.
        let code =
            unsafe { (cuda.launch)(self.0, x, y, 1, THREADS, 1, 1, 0, stream, list, null()) };
        cuda.check("start a copy", code)
    }
}

impl Kernel {
    pub fn load(cuda: &Entered, bounce: &Bounce) -> Result<Self> {
        let function = Function::load(cuda, include_str!("copy.ptx"), c"copy_rows")?;
        let kernel = Self(function);
        // The first launch may allocate, so it is made now rather than during a transfer.
        for rows in Rows::steps(8, false) {
            // SAFETY: the kernel copies one word of the bounce buffer to the next.
            unsafe { kernel.queue(cuda, bounce, bounce.address + 8, bounce.address, rows) }?;
        }
        bounce.wait(cuda)?;
        Ok(kernel)
    }

    /// # Safety
    /// The rows lie within memory at `to` and at `from` that the caller may use.
    pub unsafe fn queue(
        &self,
        cuda: &Entered,
        bounce: &Bounce,
        to: u64,
        from: u64,
        rows: Rows,
    ) -> Result<()> {
        let (to, from) = (to + rows.offset as u64, from + rows.offset as u64);
        let (width, len) = (rows.width as u32, rows.len as u32);
        let in_words = (to | from | u64::from(len)).is_multiple_of(8);
        let unit: u32 = if in_words { 8 } else { 1 };
        let parameters: [*const c_void; 5] = [
            (&raw const to).cast(),
            (&raw const from).cast(),
            (&raw const width).cast(),
            (&raw const len).cast(),
            (&raw const unit).cast(),
        ];
        let grid = [(len / unit).div_ceil(THREADS), 1];
        // SAFETY: the rows lie within valid memory at both ends, and the parameters match copy.ptx.
        unsafe { self.0.launch(cuda, bounce, grid, &parameters) }
    }
}
