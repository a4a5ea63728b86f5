//! Each cause of a miss, as `records why` names it.

use std::{
    fs,
    io::{Read, Write},
    net::TcpListener,
    ops::Range,
    os::unix::fs::FileExt,
    time::Duration,
};

use kvloft::{
    cache::{
        Address, Cache, CacheOptions, Contents, Evict, Marks, PageSet, Policy, Publish, Query,
        ResidentOptions, Sequence, Step, Subject,
    },
    key::{Scope, Selector, Space, SpaceKind},
    op::Control,
    records::{self, Level},
    store::{Store, StoreOptions},
};
use serde_json::{Value, json};

use crate::{BLOCK, Recorder, open, tokens};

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
        [(Level::Full, "never_seen 4, evicted 2"), (Level::Basic, "never_seen_or_evicted 4, evicted 2")]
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

#[test]
fn the_basic_level_names_the_evictions_that_the_policy_remembers() {
    for (policy, expected) in
        [(Policy::Adaptive, "never_seen_or_evicted 6, evicted 3"), (Policy::Lru, "never_seen_or_evicted 9")]
    {
        let recorder = Recorder::new(Level::Basic);
        let resident = ResidentOptions { max_bytes: Some(4), policy, ..ResidentOptions::new(12) };
        let cache = open(None, "f16", CacheOptions { resident: Some(resident), ..CacheOptions::default() });
        for (first_page, blocks) in [(0, "ab"), (4, "wxyz"), (8, "ab"), (11, "w")] {
            let mut pages = Vec::from_iter(first_page..first_page + blocks.len() as u32);
            if blocks == "w" {
                cache.evict_pages(&Evict::bytes(4), None).unwrap();
            }
            assert_eq!(ask(&cache, blocks), 0);
            cache
                .publish_pages(&sequence(&cache, blocks), (0, 0), &mut pages, Marks::default(), None)
                .unwrap();
        }
        assert_eq!(recorder.causes(), expected);
    }
}

#[test]
#[cfg(feature = "valkey")]
fn a_tier_that_refuses_to_open_leaves_a_fault_without_the_password() {
    for level in [Level::Basic, Level::Full] {
        let recorder = Recorder::new(level);
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap();
        let answering = std::thread::spawn(move || {
            let mut client = server.accept().unwrap().0;
            assert!(client.read(&mut [0; 256]).unwrap() > 0);
            client.write_all(b"-WRONGPASS invalid username-password pair: hunter2\r\n").unwrap();
        });
        assert!(Store::connect(format!("redis://:hunter2@{address}"), StoreOptions::default()).is_err());
        answering.join().unwrap();
        let faults = recorder.tool(&["records", "show", "--kind", "fault"]);
        let cause = format!("tier redis://{address}: the server refused the URL's user or password");
        assert_eq!(Vec::from_iter(faults.iter().map(|fault| &fault["cause"])), [&cause]);
        assert!(!fs::read(recorder.path("records")).unwrap().windows(7).any(|bytes| bytes == b"hunter2"));
    }
}
