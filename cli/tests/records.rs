//! The tool under KVLOFT_RECORDS, and `records` on files that are whole, locked, damaged or foreign.

#![cfg(feature = "records")]

use std::{
    fs,
    os::unix::fs::{FileExt, PermissionsExt},
    process::{Command, Output, Stdio},
};

use rusqlite::Connection;
use serde_json::{Value, json};
use tempfile::TempDir;

const FILE: &str = "file:my records?.db";

struct Shell(TempDir);

impl Shell {
    fn new() -> Self {
        let shell = Self(TempDir::new_in("/dev/shm").unwrap());
        fs::write(shell.0.path().join("bytes"), vec![7; 400 << 10]).unwrap();
        shell
    }

    fn file(&self) -> std::path::PathBuf {
        self.0.path().join(FILE)
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kvloft"));
        command
            .args(args)
            .current_dir(&self.0)
            .env("KVLOFT_RECORDS", FILE)
            .env_remove("KVLOFT_RECORDS_LEVEL");
        command
    }

    fn run(&self, code: i32, args: &[&str]) -> Output {
        let output = self.command(args).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{args:?}: {output:?}");
        output
    }

    /// Gives what it wrote to stderr.
    fn put(&self, name: &str) -> String {
        String::from_utf8(self.run(0, &["put", "kv?size=1MiB", name, "bytes"]).stderr).unwrap()
    }

    fn records(&self, args: &[&str]) -> Vec<Value> {
        let output = self.run(0, &[&["records", args[0], FILE, "--json"], &args[1..]].concat());
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
    }

    fn all_refuse(&self, cause: &str) {
        let before = fs::read(self.file()).unwrap();
        for args in [&["sessions"][..], &["show"], &["why"], &["prune", "--keep", "0"]] {
            let output = self.run(2, &[&["records"], args, &[FILE]].concat());
            assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
        }
        self.run(0, &["purge", "kv?size=1MiB"]);
        assert!(self.put("unrecorded").contains(cause));
        assert_eq!(self.run(0, &["get", "kv", "unrecorded"]).stdout.len(), 400 << 10);
        assert!(fs::read(self.file()).unwrap() == before, "the file was changed");
    }
}

#[test]
fn only_a_run_that_changes_something_or_meets_a_fault_leaves_a_session() {
    let shell = Shell::new();
    fs::write(shell.file(), "").unwrap();
    let sessions = || shell.records(&["sessions"]).len();
    assert_eq!((sessions(), shell.put("a"), sessions()), (0, String::new(), 1));
    assert_eq!(fs::metadata(shell.file()).unwrap().permissions().mode() & 0o777, 0o600);
    let rows = shell.records(&["show"]);

    shell.put("a");
    for (code, args) in [(0, &["get", "kv", "a"][..]), (1, &["get", "kv", "b"]), (0, &["ls", "kv"])] {
        shell.run(code, args);
    }
    shell.run(0, &["verify", "kv"]);
    shell.run(0, &["purge", "kv", "--prefix", "z"]);
    shell.run(2, &["ls", "nowhere"]);
    assert_eq!((sessions(), shell.records(&["show"])), (1, rows));

    let arena = fs::File::options().write(true).open(shell.0.path().join("kv/kvloft.arena")).unwrap();
    arena.write_all_at(b"damage", 100).unwrap();
    shell.run(1, &["get", "kv", "a"]);
    assert_eq!((sessions(), &shell.records(&["show", "--kind", "damage"])[0]["object"]), (2, &json!("a")));
    for name in ["b", "c", "d"] {
        shell.put(name);
    }
    shell.run(0, &["purge", "kv"]);
    assert_eq!((sessions(), &shell.records(&["show", "--kind", "purge"])[0]["count"]), (6, &json!(2)));
    let totals = json!({ "totals": { "missed_gets": 1, "evicted": 1, "purged": 2, "damaged": 1 } });
    assert_eq!(shell.records(&["why"]), [totals]);
}

#[test]
fn processes_share_a_file_and_a_prune_keeps_the_newest() {
    let shell = Shell::new();
    let start = |run: usize| {
        let mut put = shell.command(&["put", "kv?size=16MiB", &run.to_string(), "bytes"]);
        put.env("KVLOFT_RECORDS_LABEL", "a\x1b[2J'); --\n").stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut pids = Vec::new();
    for child in Vec::from_iter((0..12).map(start)) {
        pids.push(json!(child.id()));
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
    let sessions = shell.records(&["sessions"]);
    assert!(sessions.len() == 12 && sessions.iter().all(|session| pids.contains(&session["pid"])));
    assert!(sessions.is_sorted_by_key(|session| session["start_us"].as_u64()));
    assert_eq!(sessions[0]["label"], "a\x1b[2J'); --");
    let text = String::from_utf8(shell.run(0, &["records", "sessions", FILE]).stdout).unwrap();
    assert!(text.lines().count() == 12 && !text.contains('\x1b'));

    assert_eq!(shell.records(&["prune", "--keep", "2"]), [json!({ "pruned": 10 })]);
    assert_eq!(shell.records(&["sessions"]), sessions[10..]);
    let of = |session: &Value| shell.records(&["show", "--session", &session["id"].to_string()]);
    assert_eq!(shell.records(&["show"]), [of(&sessions[10]), of(&sessions[11])].concat());
    shell.run(2, &["records", "show", FILE, "--session", &sessions[0]["id"].to_string()]);
}

#[test]
fn rows_that_do_not_decode_are_skipped_and_counted() {
    let shell = Shell::new();
    ["a", "b", "c"].into_iter().for_each(|name| drop(shell.put(name)));
    let rows = shell.records(&["show"]).len();
    let damage = "UPDATE records SET body = x'9bffffffffffffffff' WHERE row = 1;
        UPDATE records SET kind = 'mark' WHERE row = 2; UPDATE records SET kind = 'later' WHERE row = 3";
    Connection::open(shell.file()).unwrap().execute_batch(damage).unwrap();
    assert_eq!(shell.records(&["show"]).len(), rows - 3);
    assert!(
        String::from_utf8_lossy(&shell.run(0, &["records", "show", FILE]).stderr).contains("skipped 3 rows")
    );
}

#[test]
fn a_file_that_cannot_be_used_is_left_whole_and_costs_records_only() {
    let shell = Shell::new();
    shell.put("a");
    let (whole, sql) =
        (fs::read(shell.file()).unwrap(), |sql| Connection::open(shell.file())?.execute_batch(sql));
    sql("PRAGMA user_version = 2").unwrap();
    shell.all_refuse("format version 2");
    fs::write(shell.file(), [&whole[..4096], &vec![0xa5; whole.len() - 4096]].concat()).unwrap();
    shell.all_refuse("damaged");
    for foreign in ["\n".into(), "someone's notes\n".repeat(100)] {
        fs::write(shell.file(), foreign).unwrap();
        shell.all_refuse("not a records file");
    }
    fs::remove_file(shell.file()).unwrap();
    sql("CREATE TABLE records (theirs)").unwrap();
    shell.all_refuse("not a records file");

    fs::write(shell.file(), whole).unwrap();
    let other = Connection::open(shell.file()).unwrap();
    other.execute_batch("BEGIN EXCLUSIVE").unwrap();
    assert!(shell.put("while locked").contains("locked"));
    drop(other);
    assert_eq!((shell.put("b"), shell.records(&["sessions"]).len()), (String::new(), 2));
}

#[test]
fn a_bad_variable_is_named() {
    let shell = Shell::new();
    for (name, value) in [("KVLOFT_RECORDS_LEVEL", "all"), ("KVLOFT_RECORDS_SIZE", "big")] {
        let output =
            shell.command(&["put", "kv?size=1MiB", name, "bytes"]).env(name, value).output().unwrap();
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stderr).contains(name),
            "{output:?}"
        );
    }
}
