//! Sets the link arguments that a plugin needs, and the `loom` configuration.

fn main() {
    // NCCL unloads plugins whether or not their threads still run.
    println!("cargo:rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo:rustc-link-arg-cdylib=-Wl,-soname,libnccl-net-braid.so");
    // RUSTFLAGS would also rebuild every dependency, some of them against loom.
    if std::env::var_os("CARGO_FEATURE_LOOM").is_some() {
        println!("cargo:rustc-cfg=loom");
    }
    println!("cargo:rerun-if-changed=build.rs");
}
