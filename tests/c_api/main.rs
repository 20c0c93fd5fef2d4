//! The built library, as C programs and the dynamic loader see it.

mod calls;
mod header;
mod library;
