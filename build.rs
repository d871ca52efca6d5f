//! Tells the linker how to make the shared library.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libkvscope.so");
    // Threads and exit handlers may outlive the last `dlclose`, so the code must stay mapped.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // MXNet's own library may be in the process, with the same names. Ours must call their own.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
