//! The committed header is what cbindgen makes of the source.

use std::{env, fs};

const HEADER: &str = "include/kvloft/kvloft.h";

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let mut made = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/ffi/mod.rs")
        .generate()
        .unwrap()
        .write(&mut made);
    if env::var_os("KVLOFT_WRITE_HEADER").is_some() {
        fs::write(HEADER, &made).unwrap();
    }
    assert!(fs::read(HEADER).unwrap() == made, "{HEADER} is out of date; run scripts/header");
}
