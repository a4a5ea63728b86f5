//! `kvloft route` on recorded streams of vLLM and SGLang.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use serde_json::Value;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/index/events").join(name)
}

fn streams() -> [PathBuf; 4] {
    ["0-vllm", "1-vllm-bytes", "2-vllm-array", "3-sglang"].map(|name| fixture(name).with_extension("msgpack"))
}

fn route(block_tokens: &str, queries: &Path, events: &[PathBuf]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvloft"));
    command.args(["route", "--json", "--block-tokens", block_tokens, "--queries"]).arg(queries).args(events);
    command.output().unwrap()
}

fn lines(bytes: &[u8]) -> Vec<Value> {
    serde_json::Deserializer::from_slice(bytes).into_iter().map(Result::unwrap).collect()
}

#[test]
fn recorded_streams_give_the_expected_overlaps() {
    let output = route("16", &fixture("queries.jsonl"), &streams());
    assert!(output.status.success(), "{output:?}");
    let (answers, expected) = (lines(&output.stdout), lines(&fs::read(fixture("expected.jsonl")).unwrap()));
    let overlaps = |lines: &[Value]| lines.iter().map(|line| line["overlap"].clone()).collect::<Vec<_>>();
    assert_eq!(overlaps(&answers), overlaps(&expected));
    assert_eq!(answers[1], serde_json::json!({ "overlap": [8, 7, 4, 4], "worker": 0 }));
}

#[test]
fn queries_saved_on_windows_give_the_same_answers() {
    let (clean, saved) = (fixture("queries.jsonl"), tempfile::NamedTempFile::new().unwrap());
    let text = fs::read_to_string(&clean).unwrap().replace('\n', "\r\n\r\n");
    fs::write(&saved, format!("\u{feff}{text}")).unwrap();
    assert_eq!(route("16", saved.path(), &streams()), route("16", &clean, &streams()));
}

#[test]
fn bad_input_is_named() {
    let (queries, scratch) = (fixture("queries.jsonl"), tempfile::NamedTempFile::new().unwrap());
    let says = |output: Output, code, cause: &str| {
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(code) && said.contains(cause), "{said}");
    };
    says(route("32", &queries, &streams()), 0, "ids of 32 tokens each");
    says(route("0", &queries, &streams()), 2, "block_tokens is 0");
    says(route("16", &queries, &["absent\x1b.msgpack".into()]), 2, r#""absent\u{1b}.msgpack""#);
    says(route("16", &queries, &[fixture("expected.jsonl")]), 2, "batch 0, at byte 0");
    fs::write(&scratch, &fs::read(&streams()[0]).unwrap()[..5000]).unwrap();
    says(route("16", &queries, &[scratch.path().into()]), 2, "ends early");
    fs::write(&scratch, "{\"tokens\": [1]}\n{\"tokens\": [-1]}\n").unwrap();
    says(route("16", scratch.path(), &streams()), 2, "line 2");
    fs::write(&scratch, "[\n{\"tokens\": [1]}\n]\n").unwrap();
    says(route("16", scratch.path(), &streams()), 2, "one object on each line");
}
