//! `records why` and `replay`, on what engines in this process have recorded.

#![cfg(feature = "records")]

mod engine;
mod replay;
mod why;

use std::{
    path::PathBuf,
    process::{Command, Output},
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use kvloft::{
    cache::{Cache, CacheOptions},
    key::Identity,
    records::{self, Level, Options},
    store::{Store, StoreOptions},
};
use serde_json::Value;
use tempfile::TempDir;

const BLOCK: usize = 4;
const PATIENCE: Duration = Duration::from_secs(60);

/// The process has one recorder, so the tests take turns.
struct Recorder {
    directory: TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Recorder {
    fn new(level: Level) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let recorder = Self { directory: TempDir::new_in("/dev/shm").unwrap(), _turn };
        recorder.next_session(level);
        recorder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn next_session(&self, level: Level) {
        records::start(Options { level, ..Options::new(self.path("records")) }).unwrap();
    }

    /// It has room for two blocks.
    fn store(&self, more_tiers: &str) -> Store {
        Store::connect(
            format!("{}?size=1MiB{more_tiers}", self.path("kv").display()),
            StoreOptions::default(),
        )
        .unwrap()
    }

    fn run(&self, args: &[&str]) -> Output {
        records::flush(PATIENCE).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_kvloft"));
        command.args(args).arg(self.path("records")).output().unwrap()
    }

    fn tool(&self, args: &[&str]) -> Vec<Value> {
        let output = self.run(&[args, &["--json"]].concat());
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
    }

    /// The causes in their order, each with the blocks that it lost.
    fn causes(&self) -> String {
        let cause = |line: &Value| {
            Some(format!("{} {}", line["cause"].as_str()?, line["tokens"].as_u64()? / BLOCK as u64))
        };
        self.tool(&["records", "why"]).iter().filter_map(cause).collect::<Vec<_>>().join(", ")
    }
}

fn open(store: Option<Store>, kv_type: &str, options: CacheOptions) -> Cache {
    let mut identity = Identity::default();
    identity.add(b"weights", &[200; 32]).unwrap().add(b"kv", kv_type.as_bytes()).unwrap();
    Cache::open(store, &identity, CacheOptions { block_tokens: BLOCK as u32, ..options }).unwrap()
}

fn tokens(blocks: impl IntoIterator<Item = u32>) -> Vec<u32> {
    blocks.into_iter().flat_map(|block| [block; BLOCK]).chain([0]).collect()
}
