fn main() {
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").include("../include").file("calls/entry.cpp");
    build.flag("-Wpedantic").warnings_into_errors(true).compile("calls");
    for path in ["calls", "../include", "../c_tests/harness.h", "../tests/faults/aftermath.h"] {
        println!("cargo::rerun-if-changed={path}");
    }
}
