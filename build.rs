use std::env::var;

fn main() -> Result<(), std::env::VarError> {
    // Before 1.0 a minor release may break the ABI, so the SONAME carries the minor number.
    let (major, minor) = (var("CARGO_PKG_VERSION_MAJOR")?, var("CARGO_PKG_VERSION_MINOR")?);
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libkvloft.so.{major}.{minor}");
    // Worker threads and the fork handlers run this library's code, so dlclose must not unmap it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rustc-env=KVLOFT_TARGET={}", var("TARGET")?);
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
