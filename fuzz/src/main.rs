//! Runs the target that `KVLOFT_FUZZ_TARGET` names under libFuzzer, which reads `KVLOFT_FUZZ_CORPUS`.

#![no_main]

use std::{env, fs, path::Path, sync::LazyLock};

use kvloft_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("KVLOFT_FUZZ_TARGET").unwrap_or_default();
    let names: Vec<_> = TARGETS.iter().map(|target| target.name).collect();
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| panic!("the targets are {names:?}"))
});

fn write_samples() {
    let corpus = env::var_os("KVLOFT_FUZZ_CORPUS").expect("scripts/fuzz names the corpus");
    for (number, sample) in (TARGET.samples)().iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("sample-{number}")), sample).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_samples(), |input: &[u8]| {
    (TARGET.run)(input);
});
