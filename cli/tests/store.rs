//! The store commands, as people type them.

use std::{
    fs,
    io::Write,
    net::Shutdown,
    os::{
        fd::OwnedFd,
        unix::{fs::FileExt, net::UnixStream},
    },
    process::{Command, Output},
};

use kvloft::{
    cache::{Address, Cache, CacheOptions, Contents, Publish, Subject},
    key::{Identity, Scope},
    store::{Store, StoreOptions},
};
use serde_json::Value;
use tempfile::TempDir;

struct Shell(TempDir);

impl Shell {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn run(&self, code: i32, args: &[&str]) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kvloft"));
        let output =
            command.args(args).current_dir(&self.0).env("XDG_CACHE_HOME", self.0.path()).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{args:?}: {output:?}");
        output
    }

    fn json(&self, code: i32, args: &[&str]) -> Vec<Value> {
        let text = String::from_utf8(self.run(code, &[args, &["--json"]].concat()).stdout).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn refuses(&self, args: &[&str], cause: &str) {
        let output = self.run(2, args);
        assert!(
            output.stdout.is_empty() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }

    fn file(&self, name: &str, size: usize) -> Vec<u8> {
        let bytes: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
        fs::write(self.0.path().join(name), &bytes).unwrap();
        bytes
    }
}

#[test]
fn objects_go_in_and_come_out() {
    let shell = Shell::new();
    let (small, large) = (shell.file("small é", 1), shell.file("large", 3 << 20));
    shell.run(0, &["put", "mön cache?size=8 mb", "a/large", "large"]);
    shell.run(0, &["put", "mön cache/?size=8MiB", "b/\x1b[2J\n", "small é"]);
    shell.run(0, &["put", "mön cache", "a/large", "small é"]);
    assert!(shell.run(0, &["get", "mön cache", "a/large"]).stdout == large);
    assert_eq!(shell.run(0, &["get", "mön cache", "b/\x1b[2J\n"]).stdout, small);
    assert!(shell.run(1, &["get", "mön cache", "other"]).stdout.is_empty());

    let listing = String::from_utf8(shell.run(0, &["ls", "mön cache"]).stdout).unwrap();
    assert_eq!(listing, "     3145728  a/large\n           1  b/\\u{1b}[2J\\n\n");
    assert_eq!(shell.json(0, &["ls", "mön cache", "--prefix", "b"])[0]["name"], "b/\x1b[2J\n");
    assert_eq!(shell.json(0, &["stats", "mön cache"])[0]["budget_bytes"], 8 << 20);
    assert_eq!(shell.json(0, &["purge", "mön cache", "--prefix", "*"])[0]["purged"], 0);
    assert_eq!(shell.json(0, &["purge", "mön cache", "--prefix", "a/"])[0]["purged"], 1);
    assert_eq!(shell.json(0, &["purge", "mön cache"])[0]["purged"], 1);

    shell.run(0, &["put", "?size=1M", "name", "small é"]);
    assert_eq!(shell.run(0, &["get", "kvloft", "name"]).stdout, small);
}

#[test]
fn stdin_may_be_a_socket() {
    let (shell, (mut ours, theirs)) = (Shell::new(), UnixStream::pair().unwrap());
    ours.write_all(b"bytes").unwrap();
    ours.shutdown(Shutdown::Write).unwrap();
    let mut put = Command::new(env!("CARGO_BIN_EXE_kvloft"));
    put.args(["put", "kv?size=1M", "name", "-"]).current_dir(&shell.0).stdin(OwnedFd::from(theirs));
    assert!(put.status().unwrap().success());
    assert_eq!(shell.run(0, &["get", "kv", "name"]).stdout, b"bytes");
}

#[test]
fn damage_gives_no_bytes() {
    let shell = Shell::new();
    shell.file("file", 1 << 20);
    let damage = || {
        shell.run(0, &["put", "kv?size=1300K", "name", "file"]);
        let arena = fs::File::options().write(true).open(shell.0.path().join("kv/kvloft.arena")).unwrap();
        arena.write_all_at(b"damage", 900_000).unwrap();
    };
    damage();
    assert!(shell.run(1, &["get", "kv", "name"]).stdout.is_empty());
    damage();
    assert_eq!(shell.json(1, &["verify", "kv"])[0]["damaged_names"][0], "name");
    shell.run(0, &["verify", "kv"]);
}

#[test]
fn errors_name_their_cause() {
    let shell = Shell::new();
    shell.file("empty", 0);
    shell.file("large", 2 << 20);
    shell.refuses(&["ls", "typo"], "no store here");
    shell.refuses(&["put", "typo", "name", "absent"], "absent");
    assert!(!shell.0.path().join("typo").exists());
    shell.refuses(&["put", "kv?size=1M", "name", "empty"], "no bytes");
    shell.refuses(&["put", "kv", "name", "large"], "larger than");
    shell.refuses(&["put", "kv", "name", "/dev/zero"], "larger than");
    shell.refuses(&["stats", "kv?size=2M"], "remove the directory");
    shell.refuses(&["purge", "kv", "--identity", "abc"], "32 hex digits");
}

#[test]
fn a_purge_takes_one_tenant_or_one_identity() {
    let shell = Shell::new();
    let store =
        Store::connect(format!("{}/kv?size=1M", shell.0.path().display()), StoreOptions::default()).unwrap();
    let identities = [b"one", b"two"].map(|weights| {
        let identity = Identity::default().add(b"weights", weights).unwrap().clone();
        let cache = Cache::open(store.clone(), &identity, CacheOptions::default()).unwrap();
        for salt in [&b""[..], b"alice", b"bob"] {
            let sequence = cache.sequence(&[0; 256], &Scope { salt, ..Scope::default() }).unwrap();
            let request = Publish {
                subject: Subject::Block(0),
                address: Address::default(),
                priority: 0,
                contents: Contents::Bytes(b"state"[..].into()),
            };
            cache.publish(&sequence, request, &store.control(None)).unwrap();
        }
        cache.identity().to_string()
    });
    assert_eq!(shell.json(0, &["purge", "kv", "--salt", "alice"])[0]["purged"], 2);
    assert_eq!(shell.json(0, &["purge", "kv", "--identity", &identities[0]])[0]["purged"], 2);
    assert_eq!(shell.json(0, &["ls", "kv", "--identity", &identities[1]]).len(), 2);
}

#[test]
fn progress_is_shown_on_a_terminal_alone() {
    let directory = tempfile::TempDir::new_in("/dev/shm").unwrap();
    let slow_put = r#"(sleep 1; echo bytes) | "$KVLOFT" put 'kv?size=1MiB' name -"#;
    let run = |program, args: &[&str]| {
        let mut command = Command::new(program);
        command.args(args).current_dir(&directory).env("KVLOFT", env!("CARGO_BIN_EXE_kvloft"));
        let output = command.env("TERM", "xterm").env("SHELL", "/bin/sh").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert_eq!(run("sh", &["-c", slow_put]), "");
    assert!(run("script", &["-qec", slow_put, "/dev/null"]).contains("reading"));
}

#[test]
#[cfg(feature = "valkey")]
fn long_work_ends_when_a_server_falls_silent_and_not_while_it_trickles() {
    use std::{io::Read, net::TcpListener, thread::sleep, time::Duration};

    use kvloft::{ErrorKind, key::Selector, op::Control, store::Store};

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", server.local_addr().unwrap());
    let answering = std::thread::spawn(move || {
        let mut client = server.accept().unwrap().0;
        for (reply, pause_ms) in [("+PONG\r\n", 0), ("*2\r\n$1\r\n0\r\n*0\r\n", 80), ("*2\r\n", 0)] {
            assert!(client.read(&mut [0; 256]).unwrap() > 0);
            for byte in reply.bytes() {
                std::io::Write::write_all(&mut client, &[byte]).unwrap();
                sleep(Duration::from_millis(pause_ms));
            }
        }
        client
    });
    let store = Store::connect(url, Default::default()).unwrap();
    let patient = Control::new(Duration::MAX).with_silence(Duration::from_millis(700));
    assert_eq!(store.purge(&Selector::default(), &patient).unwrap(), 0);
    let error = store.purge(&Selector::default(), &patient).unwrap_err();
    assert!(error.kind() == ErrorKind::Timeout && error.to_string().contains("no answer"), "{error}");
    answering.join().unwrap();
}
