fn main() {
    println!("cargo::rerun-if-env-changed=KVLOFT_PREFIX");
    // Lints need no library, so the prefix may be unset.
    if let Ok(prefix) = std::env::var("KVLOFT_PREFIX") {
        println!("cargo::rustc-link-search={prefix}/lib");
        println!("cargo::rustc-link-arg=-Wl,-rpath,{prefix}/lib");
    }
}
