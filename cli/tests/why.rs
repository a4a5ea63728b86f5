//! `records why` and `replay`, on what engines in this process have recorded.

#![cfg(feature = "records")]

use std::{
    fs,
    net::TcpListener,
    ops::Range,
    os::unix::fs::FileExt,
    path::PathBuf,
    process::Command,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use kvloft::{
    cache::{
        Address, Cache, CacheOptions, Contents, Evict, Marks, PageSet, Policy, Publish, Query,
        ResidentOptions, Sequence, Step, Subject,
    },
    key::{Identity, Scope, Selector, Space, SpaceKind},
    op::Control,
    records::{self, Level, Options},
    store::{Store, StoreOptions},
};
use serde_json::{Value, json};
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

    fn tool(&self, args: &[&str]) -> Vec<Value> {
        records::flush(PATIENCE).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_kvloft"));
        let output = command.args(args).arg(self.path("records")).arg("--json").output().unwrap();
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

/// A block for each letter.
fn sequence(cache: &Cache, blocks: &str) -> Sequence {
    let scope = Scope { salt: b"secret salt", ..Scope::default() };
    cache.sequence(&tokens(blocks.bytes().map(|letter| 0x5ec2_e700 | u32::from(letter))), &scope).unwrap()
}

fn ask(cache: &Cache, blocks: &str) -> usize {
    cache.acquire(&sequence(cache, blocks), Query::default(), &cache.control(None)).unwrap().0.n_tokens
        / BLOCK
}

fn publish(cache: &Cache, blocks: &str, which: Range<usize>) {
    publish_sequence(cache, &sequence(cache, blocks), which);
}

fn publish_sequence(cache: &Cache, sequence: &Sequence, which: Range<usize>) {
    for block in which {
        let contents = Contents::Bytes([7; 400 << 10][..].into());
        let request =
            Publish { subject: Subject::Block(block), address: Address::default(), priority: 0, contents };
        cache.publish(sequence, request, &cache.control(None)).unwrap();
    }
}

fn serve(cache: &Cache, blocks: &str) {
    publish(cache, blocks, ask(cache, blocks)..blocks.len());
}

#[test]
fn a_small_budget_is_named_with_how_long_ago_it_evicted() {
    for (level, expected) in
        [(Level::Full, "never_seen 4, evicted 2"), (Level::Basic, "never_seen_or_evicted 6")]
    {
        let recorder = Recorder::new(level);
        let cache = open(Some(recorder.store("")), "f16", CacheOptions::default());
        ["ab", "xy"].into_iter().for_each(|blocks| serve(&cache, blocks));
        recorder.next_session(level);
        std::thread::sleep(Duration::from_millis(30));
        serve(&cache, "ab");
        assert_eq!(recorder.causes(), expected);
        if level == Level::Full {
            assert!(
                recorder.tool(&["records", "why"])[1]["seconds_before"]["median"].as_f64().unwrap() >= 0.03
            );
            let hits = |row: &Value| row["hits"].as_u64().unwrap();
            let rows = recorder.tool(&["replay", "--blocks", "2,4"]);
            assert_eq!(Vec::from_iter(rows.iter().map(hits)), [0, 2]);
        }
    }
}

#[test]
fn the_field_in_which_two_runs_differ_is_named() {
    let recorder = Recorder::new(Level::Basic);
    for kv_type in ["f16", "f16", "q8_0"] {
        recorder.next_session(Level::Basic);
        serve(&open(Some(recorder.store("")), kv_type, CacheOptions::default()), "a");
    }
    let lines = recorder.tool(&["records", "why"]);
    assert_eq!(recorder.causes(), "never_seen 2");
    assert_eq!(lines[1]["identity"]["fields"], json!([{ "field": "kv", "before": "f16", "after": "q8_0" }]));
}

#[test]
fn damage_purges_and_refusals_are_named() {
    let recorder = Recorder::new(Level::Full);
    let cache = open(Some(recorder.store("")), "f16", CacheOptions::default());
    publish(&cache, "ab", 0..2);
    let arena = fs::File::options().write(true).open(recorder.path("kv/kvloft.arena")).unwrap();
    arena.write_all_at(b"damage", 100).unwrap();
    let (_, lease) = cache.acquire(&sequence(&cache, "ab"), Query::default(), &cache.control(None)).unwrap();
    assert!(lease.borrow(0, &cache.control(None)).unwrap().is_none());
    drop(lease);
    assert_eq!((ask(&cache, "ab"), recorder.causes()), (0, "damaged 4".into()));

    publish(&cache, "xyz", 0..3);
    cache.store().unwrap().purge(&Selector::default(), &cache.control(None)).unwrap();
    assert_eq!([ask(&cache, "xyz"), ask(&cache, "xyz")], [0, 0]);
    assert_eq!(recorder.causes(), "damaged 4, purged 4, never_seen 1, not_stored 1");
}

#[test]
#[cfg(feature = "valkey")]
fn deadlines_and_dead_tiers_are_named_and_no_secret_is_kept() {
    for level in [Level::Basic, Level::Full] {
        let recorder = Recorder::new(level);
        // A server of the test's own, which hangs up on every caller.
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!(";redis://:secret%20password@{}", server.local_addr().unwrap());
        std::thread::spawn(move || server.incoming().for_each(drop));
        let cache = open(Some(recorder.store(&url)), "f16", CacheOptions::default());
        publish(&cache, "a", 0..1);
        assert_eq!(ask(&cache, "abcd"), 1);
        cache.acquire(&sequence(&cache, "xy"), Query::default(), &Control::new(Duration::ZERO)).unwrap();
        assert_eq!(recorder.causes(), "tier_down 3, deadline 2");
        assert_eq!(recorder.tool(&["records", "show", "--kind", "breaker"])[0]["open"], true);
        let is_down =
            || records::samples().iter().any(|it| it.metric.name == "kvloft_tier_down" && it.value == 1);
        assert!(is_down());

        let file = fs::read(recorder.path("records")).unwrap();
        for secret in [&b"secret"[..], b"\xe7\xc2\x5e", b"\x5e\xc2\xe7"] {
            assert!(!file.windows(secret.len()).any(|bytes| bytes == secret));
        }
    }
}

#[test]
fn a_missing_checkpoint_is_named() {
    let recorder = Recorder::new(Level::Full);
    let options = CacheOptions { spaces: vec![Space::of(SpaceKind::Recurrent)], ..CacheOptions::default() };
    let cache = open(Some(recorder.store("")), "f16", options);
    assert_eq!(ask(&cache, "abcd"), 0);
    publish(&cache, "abcd", 3..4);
    assert_eq!(ask(&cache, "abcx"), 0);
    assert_eq!(recorder.causes(), "never_seen 5, no_checkpoint 3");
}

#[test]
fn a_hybrid_model_tells_a_checkpoint_that_was_never_taken_from_one_that_was_evicted() {
    let recorder = Recorder::new(Level::Full);
    let spaces = vec![Space::default(), Space::of(SpaceKind::Recurrent)];
    let resident = Some(ResidentOptions::of(vec![PageSet::new(16, 1); 2]));
    let cache = open(None, "f16", CacheOptions { spaces, resident, ..CacheOptions::default() });
    let computed = sequence(&cache, "abcd");
    for (space, first, mut pages) in [(0, 0, vec![0, 1, 2, 3]), (1, 1, vec![0]), (1, 3, vec![1])] {
        cache.publish_pages(&computed, (space, first), &mut pages, Marks::default(), None).unwrap();
    }
    drop(computed);
    assert_eq!((ask(&cache, "abcxy"), recorder.causes()), (2, "never_seen 2, no_checkpoint 1".into()));
    assert_eq!(ask(&cache, "abcd"), 4);
    cache.evict_pages(&Evict { space: 1, ..Evict::bytes(1) }, None).unwrap();
    assert_eq!(
        (ask(&cache, "abc"), recorder.causes()),
        (0, "never_seen 2, evicted 2, no_checkpoint 2".into())
    );
}

#[test]
fn tainted_state_is_named() {
    for (level, expected) in [(Level::Full, "tainted 2, never_seen 1"), (Level::Basic, "tainted 3")] {
        let recorder = Recorder::new(level);
        let cache = open(Some(recorder.store("")), "f16", CacheOptions::default());
        let lossy = sequence(&cache, "ab");
        lossy.advance(&Step { is_lossy: true, ..Step::prefill(0..2 * BLOCK) }).unwrap();
        publish_sequence(&cache, &lossy, 0..2);
        assert_eq!((ask(&cache, "abc"), recorder.causes()), (0, expected.into()));
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Room {
    Displace,
    /// The engine evicts for itself, this many blocks at least.
    Evict(usize),
}

/// Chats that come back with what was decoded for them. Gives the blocks that hit.
fn run_engine(size: usize, policy: Policy, room: Room, seed: u64) -> usize {
    let n_pages = (size + if room == Room::Displace { 64 } else { 0 }) as u32;
    let resident = ResidentOptions { max_bytes: Some(size as u64), policy, ..ResidentOptions::new(n_pages) };
    let cache = open(None, "f16", CacheOptions { resident: Some(resident), ..CacheOptions::default() });
    let (mut random, mut chats) = (fastrand::Rng::with_seed(seed), Vec::<Vec<u32>>::new());
    let (mut free, mut hits) = (Vec::from_iter(0..n_pages), 0);
    for _ in 0..3000 {
        let earlier =
            chats.iter().rev().nth(random.usize(..300)).filter(|chat| chat.len() < 40 && random.bool());
        let mut chat = earlier.cloned().unwrap_or(vec![0]);
        chat.extend((0..random.usize(..6)).map(|_| random.u32(..)));
        let mut sequence = cache.sequence(&tokens(chat.clone()), &Scope::default()).unwrap();
        let (found, lease) = cache.acquire(&sequence, Query::default(), &cache.control(None)).unwrap();
        lease.lend_to(&sequence).unwrap();
        drop(lease);
        let (mut done, mut decoded) = (found.n_tokens / BLOCK, random.usize(..3));
        hits += done;
        while done < chat.len() || decoded > 0 {
            if done == chat.len() {
                chat.push(random.u32(..));
                sequence.trim(done * BLOCK).unwrap();
                sequence.append(&tokens([chat[done]]), &[]).unwrap();
                decoded -= 1;
            }
            let count = (chat.len() - done).min(4);
            if let (Room::Evict(least), missing @ 1..) = (room, count.saturating_sub(free.len())) {
                free.extend(cache.evict_pages(&Evict::bytes(missing.max(least) as u64), None).unwrap().pages);
            }
            let mut pages = free.split_off(free.len() - count);
            let placed =
                cache.publish_pages(&sequence, (0, done), &mut pages, Marks::default(), None).unwrap();
            free.extend(placed.freed);
            done += count;
        }
        chats.push(chat);
        let block = (sequence.tenant(), sequence.key(done - 1).unwrap());
        drop(sequence);
        match random.usize(..1000) {
            0 => drop(cache.purge(&Selector::default(), &cache.control(None)).unwrap()),
            1..20 => free.extend(cache.evict(block, &Evict::bytes(0), &cache.control(None)).unwrap().pages),
            _ => {}
        }
    }
    hits
}

#[test]
fn a_replay_at_the_recorded_size_gives_the_live_hits_exactly() {
    for (seed, room) in (1..).zip([Room::Displace, Room::Evict(1), Room::Evict(50)]) {
        for policy in [Policy::Adaptive, Policy::Lru] {
            let recorder = Recorder::new(Level::Full);
            let live = run_engine(300, policy, room, seed);
            records::stop(PATIENCE).unwrap();
            let rows = recorder.tool(&["replay", "--blocks", "300,100,900"]);
            let hits = Vec::from_iter(rows.iter().map(|row| row["hits"].as_u64().unwrap() as usize));
            assert_eq!(
                (hits[0], &rows[0]["live_hits"], &rows[0]["policy"]),
                (live, &json!(live), &json!(policy.name()))
            );

            // At other sizes, and with the other policy, it comes close to an engine that really had them.
            let other = if policy == Policy::Lru { Policy::Adaptive } else { Policy::Lru };
            let row = &recorder.tool(&["replay", "--blocks", "300", "--policy", other.name()])[0];
            let other_hits = row["hits"].as_u64().unwrap() as usize;
            for (replayed, size, policy) in
                [(hits[1], 100, policy), (hits[2], 900, policy), (other_hits, 300, other)]
            {
                let real = run_engine(size, policy, room, seed);
                let percent = if policy == Policy::Lru { 1 } else { 8 };
                assert!(
                    replayed.abs_diff(real) * 100 <= real * percent,
                    "{replayed} for {real} at {size}, {policy}"
                );
            }
        }
    }
}
