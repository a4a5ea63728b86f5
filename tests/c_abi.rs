//! Builds each program in `c_tests/` against the shared library, and runs it.
//!
//! `KVLOFT_PREFIX` names an installed package to test in place of cargo's own build.

#![allow(unsafe_code)]

use std::{
    collections::BTreeSet,
    env,
    ffi::{CStr, c_char},
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use tempfile::TempDir;

const SONAME: &str =
    concat!("libkvloft.so.", env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"));

/// The library and the directory of its headers.
fn package() -> (PathBuf, PathBuf) {
    match env::var_os("KVLOFT_PREFIX").map(PathBuf::from) {
        Some(prefix) => (prefix.join("lib/libkvloft.so"), prefix.join("include")),
        None => (env::current_exe().unwrap().with_file_name("libkvloft.so"), "include".into()),
    }
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    output
}

fn compiler(is_cpp: bool) -> Command {
    let mut build = cc::Build::new();
    build
        .target(env!("KVLOFT_TARGET"))
        .host(env!("KVLOFT_TARGET"))
        .opt_level(1)
        .debug(true)
        .cargo_metadata(false);
    build.cpp(is_cpp).std(if is_cpp { "c++17" } else { "c11" }).include(package().1);
    let mut command = build.get_compiler().to_command();
    command.args(["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread"]);
    command
}

fn exports() -> BTreeSet<String> {
    let listing = succeed(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(package().0));
    String::from_utf8(listing.stdout).unwrap().lines().map(str::to_owned).collect()
}

fn files_in(directory: impl AsRef<Path>, extensions: &[&str]) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let has_extension =
        |path: &PathBuf| extensions.iter().any(|&wanted| path.extension() == Some(wanted.as_ref()));
    paths.filter(has_extension).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Runs a program with a fresh directory in memory and one on disk, and gives the exports that it called.
fn run_program(source: &Path) -> BTreeSet<String> {
    let (memory, disk) =
        (TempDir::new_in("/dev/shm").unwrap(), TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let build = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (program, library) = (build.path().join("program"), build.path().join(SONAME));
    std::os::unix::fs::symlink(package().0.canonicalize().unwrap(), &library).unwrap();
    let mut compile = compiler(source.extension().unwrap() == "cpp");
    succeed(compile.arg(source).arg(&library).args(["-Wl,-z,lazy", "-o"]).arg(&program));

    // With lazy binding, the loader logs a symbol when it is first called.
    let output = succeed(
        Command::new(&program)
            .args([memory.path(), disk.path()])
            .env("LD_LIBRARY_PATH", build.path())
            .env("LD_DEBUG", "bindings")
            .env("LD_DEBUG_OUTPUT", build.path().join("bindings.log")),
    );
    assert!(output.stdout.is_empty() && output.stderr.is_empty(), "{source:?} or kvloft printed: {output:?}");
    let logs = fs::read_dir(build.path()).unwrap().map(|entry| entry.unwrap().path());
    let logs = logs.filter(|path| path.file_stem().unwrap() == "bindings.log");
    let log: String = logs.map(|path| fs::read_to_string(path).unwrap()).collect();
    log.lines()
        .filter_map(|line| Some(line.split_once("symbol `")?.1.split_once('\'')?.0.to_owned()))
        .collect()
}

/// `KVLOFT_C_TEST` picks the programs whose paths hold its text.
#[test]
fn the_harness_passes_and_calls_every_export() {
    let only = env::var("KVLOFT_C_TEST").unwrap_or_default();
    let mut uncalled = exports();
    for source in
        files_in("c_tests", &["c", "cpp"]).iter().filter(|path| path.to_str().unwrap().contains(&only))
    {
        let called = run_program(source);
        uncalled.retain(|name| !called.contains(name));
    }
    assert!(uncalled.is_empty() || !only.is_empty(), "no program in c_tests calls {uncalled:?}");
}

#[test]
fn the_library_exports_what_the_header_declares() {
    let header = fs::read_to_string(package().1.join("kvloft/kvloft.h")).unwrap();
    let code =
        header.lines().filter(|line| !line.trim_start().starts_with("//") && !line.starts_with("typedef"));
    let names = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let declared: BTreeSet<_> = names.filter(|name| name.starts_with("kvloft_")).map(str::to_owned).collect();
    assert_eq!(exports(), declared);
    assert!(declared.len() <= 130, "the ABI has grown to {} functions", declared.len());
}

#[test]
fn each_header_compiles_alone() {
    let headers = package().1.join("kvloft");
    let check = |header: &Path, is_cpp| {
        let language = if is_cpp { "-xc++" } else { "-xc" };
        succeed(
            compiler(is_cpp).args(["-fsyntax-only", "-include"]).arg(header).args([language, "/dev/null"]),
        );
    };
    check(&headers.join("kvloft.h"), false);
    check(&headers.join("kvloft.hpp"), true);
    files_in(headers.join("cpp"), &["hpp"]).iter().for_each(|header| check(header, true));
}

#[test]
fn the_library_loads_and_unloads_at_run_time() {
    // SAFETY: the library runs nothing when it loads, and the symbol has this type in the header.
    unsafe {
        let library = libloading::Library::new(package().0).unwrap();
        let version = library.get::<extern "C" fn() -> *const c_char>(b"kvloft_version").unwrap();
        assert_eq!(CStr::from_ptr(version()).to_str(), Ok(env!("CARGO_PKG_VERSION")));
        library.close().unwrap();
    }
}
