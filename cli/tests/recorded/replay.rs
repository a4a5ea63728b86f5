//! A replay against the engine that was recorded, and against engines that really had other sizes.

use std::fs;

use kvloft::{
    cache::{
        Offload, Policy,
        replay::{Recording, Setting, Size},
    },
    key::SpaceKind::{self, Paged, Recurrent, Window},
    records::{self, Filter, Level, Record, Records, action::Action},
};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    PATIENCE, Recorder,
    engine::{Engine, Setup, Traffic},
};

const REQUESTS: usize = 400;
const POLICIES: [Policy; 2] = [Policy::Adaptive, Policy::Lru];
const MODELS: [&[SpaceKind]; 5] =
    [&[Paged], &[Paged, Recurrent], &[Paged, Window, Paged], &[Recurrent], &[Window, Recurrent]];

/// The engine restarts halfway, as another session. Gives the live hits.
fn record(setup: Setup, seed: u64) -> (Recorder, u64) {
    record_many(setup, seed, REQUESTS)
}

fn record_many(setup: Setup, seed: u64, requests: usize) -> (Recorder, u64) {
    let (recorder, mut traffic) = (Recorder::new(Level::Full), Traffic::new(seed));
    Engine::open(setup, &recorder.path("kv")).run(&mut traffic, requests / 2);
    recorder.next_session(Level::Full);
    Engine::open(setup, &recorder.path("kv")).run(&mut traffic, requests / 2);
    records::stop(PATIENCE).unwrap();
    (recorder, traffic.hits)
}

/// The caller has the recorder's turn, and has stopped it.
fn unrecorded_hits(setup: Setup, seed: u64) -> u64 {
    let (directory, mut traffic) = (TempDir::new_in("/dev/shm").unwrap(), Traffic::new(seed));
    (0..2).for_each(|_| Engine::open(setup, directory.path()).run(&mut traffic, REQUESTS / 2));
    traffic.hits
}

fn hits(row: &Value) -> u64 {
    row["hits"].as_u64().unwrap()
}

fn size_arguments(setup: Setup) -> [String; 2] {
    match setup.blocks {
        // With no paged space, the size is the largest pool's.
        Some(blocks) if setup.kinds == [Recurrent] => ["--blocks".into(), blocks.div_ceil(4).to_string()],
        Some(blocks) => ["--blocks".into(), blocks.to_string()],
        None => ["--bytes".into(), format!("{}KiB", setup.tier_kib[0])],
    }
}

/// Each model with each policy, and with and without variants. `KVLOFT_SEEDS=N` runs N times as many.
fn check_exact(base: Setup) {
    let rounds = std::env::var("KVLOFT_SEEDS").map_or(1, |text| text.parse().unwrap());
    for seed in 0..rounds * 2 * MODELS.len() {
        let (kinds, has_variants) = (MODELS[seed % MODELS.len()], seed / MODELS.len() % 2 == 1);
        let setup = Setup {
            kinds,
            has_variants,
            policy: POLICIES[usize::from(seed % 3 == 2)],
            is_unruly: true,
            ..base
        };
        let (recorder, live) = record(setup, seed as u64);
        let [option, size] = size_arguments(setup);
        let output = recorder.run(&["replay", "--json", &option, &size]);
        assert!(output.status.success() && output.stderr.is_empty(), "seed {seed}, {setup:?}: {output:?}");
        let row: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!((hits(&row), row["live_hits"].as_u64()), (live, Some(live)), "seed {seed}, {setup:?}");
        assert_eq!(row["resident_hits"] == 0, setup.blocks.is_none());
        assert_eq!(row["policy"], setup.policy.name());

        let recording = Recording::new(read(&recorder));
        let unlimited =
            recording.hits(Setting { size: Size::Unlimited, ..Setting::default() }, || {}).unwrap().all;
        assert!(0 < live && live < unlimited, "seed {seed}, {setup:?} lost nothing to eviction");
    }
}

fn read(recorder: &Recorder) -> Vec<(u64, Record)> {
    let records = Records::of(&recorder.path("records"), Filter::default()).unwrap().map(Result::unwrap);
    records.map(|(row, record)| (row.session, record)).collect()
}

#[test]
fn resident_pages_that_are_displaced_replay_exactly() {
    check_exact(Setup { blocks: Some(120), ..Setup::default() });
}

#[test]
fn resident_pages_that_the_engine_evicts_replay_exactly() {
    check_exact(Setup { blocks: Some(120), evicts: 7, ..Setup::default() });
}

#[test]
fn a_directory_replays_exactly() {
    check_exact(Setup { tier_kib: &[1200], ..Setup::default() });
}

#[test]
fn a_directory_whose_policy_has_learnt_from_its_clock_replays_exactly() {
    let (recorder, live) = record_many(Setup { tier_kib: &[800], ..Setup::default() }, 1, 10 * REQUESTS);
    let [own, lru] = POLICIES
        .map(|policy| hits(&recorder.tool(&["replay", "--bytes", "800KiB", "--policy", policy.name()])[0]));
    assert_eq!(own, live);
    assert_ne!(lru, live);
}

#[test]
fn shards_in_two_directories_replay_exactly() {
    check_exact(Setup { tier_kib: &[500, 1500], shards: 2, ..Setup::default() });
}

#[test]
fn resident_pages_that_are_written_back_replay_exactly() {
    check_exact(Setup {
        blocks: Some(60),
        evicts: 1,
        offload: Offload::WriteBack,
        tier_kib: &[700],
        ..Setup::default()
    });
}

#[test]
fn resident_pages_that_are_written_through_replay_exactly() {
    check_exact(Setup {
        blocks: Some(60),
        offload: Offload::WriteThrough,
        tier_kib: &[700],
        ..Setup::default()
    });
}

#[test]
fn at_other_sizes_and_policies_it_comes_close_to_an_engine_that_had_them() {
    let resident = Setup { blocks: Some(150), policy: Policy::Lru, ..Setup::default() };
    let stored = Setup { blocks: None, tier_kib: &[800], ..resident };
    let written_back = Setup { offload: Offload::WriteBack, tier_kib: &[2000], ..resident };
    let cases = [
        (resident, Setup { blocks: Some(50), ..resident }),
        (resident, Setup { blocks: Some(450), ..resident }),
        (resident, Setup { policy: Policy::Adaptive, ..resident }),
        (Setup { evicts: 20, ..resident }, Setup { evicts: 20, blocks: Some(70), ..resident }),
        (Setup { evicts: 20, ..resident }, Setup { evicts: 20, blocks: Some(450), ..resident }),
        (written_back, Setup { blocks: Some(50), ..written_back }),
        (stored, Setup { tier_kib: &[400], ..stored }),
        (stored, Setup { policy: Policy::Adaptive, ..stored }),
    ];
    for (seed, (recorded, other)) in (1..).zip(cases) {
        for kinds in &MODELS[..2] {
            let (recorded, other) = (Setup { kinds, ..recorded }, Setup { kinds, ..other });
            let (recorder, live) = record(recorded, seed);
            let ([option, size], real) = (size_arguments(other), unrecorded_hits(other, seed));
            let replayed =
                hits(&recorder.tool(&["replay", &option, &size, "--policy", other.policy.name()])[0]);
            println!("{live} live, {replayed} replayed, {real} real: {other:?}");
            let percent = match (other.tier_kib.is_empty(), kinds.len()) {
                // Where the engine would have taken its checkpoints is not known.
                (_, 2) if real < live => 50,
                (true, _) => 5,
                (false, _) => 15,
            };
            assert!(replayed.abs_diff(real) * 100 <= real * percent, "{replayed} for {real} with {other:?}");
            assert!(other.policy != recorded.policy || (replayed < live) == (real < live));
        }
    }
}

#[test]
fn a_smaller_cache_finds_in_its_store_what_the_recorded_one_never_wrote_back() {
    let setup = Setup {
        blocks: Some(20_000),
        offload: Offload::WriteBack,
        tier_kib: &[120_000],
        tier_objects: 30_000,
        ..Setup::default()
    };
    let (recorder, live) = record_many(setup, 1, 4000);
    let replayed = hits(&recorder.tool(&["replay", "--blocks", "50"])[0]);
    assert!(live > 1000 && replayed >= live, "{replayed} for {live}");
}

#[test]
fn a_directory_that_is_larger_than_the_machine_takes_little_memory() {
    const SCALE: u64 = 1 << 19;
    let (recorder, live) = record(Setup { tier_kib: &[1000], policy: Policy::Lru, ..Setup::default() }, 1);
    let mut records = read(&recorder);
    for (_, record) in &mut records {
        match record {
            Record::Tier(tier) => tier.directory.iter_mut().for_each(|directory| {
                (directory.capacity_bytes, directory.max_objects) =
                    (directory.capacity_bytes * SCALE, 9_000_000);
            }),
            Record::Actions { actions, .. } => actions.iter_mut().for_each(|action| {
                if let Action::Use { object, .. } | Action::Reserve { object, .. } = action {
                    object.bytes = object.bytes.next_multiple_of(4096) * SCALE;
                }
            }),
            _ => {}
        }
    }
    let replayed = Recording::new(records).hits(Setting::default(), || {}).unwrap().all;
    assert!(replayed.abs_diff(live) * 20 < live, "{replayed} for {live}");
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak_kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    assert!(peak_kib.parse::<u64>().unwrap() < 400 << 10, "{peak_kib} KiB");
}

#[test]
fn a_replay_that_cannot_be_exact_says_so() {
    let (recorder, _) = record(Setup { tier_kib: &[1200], ..Setup::default() }, 1);
    let second = recorder.tool(&["records", "sessions"])[1]["id"].to_string();
    let output = recorder.run(&["replay", "--session", &second]);
    let (curve, warning) =
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    assert!(warning.contains("estimates") && warning.contains("a directory was not new"), "{warning}");
    assert!(curve.contains("1.2 MiB") && curve.contains("live"), "{curve}");
    for (arguments, cause) in [(["--tier", "1"], "tier 1"), (["--bytes", "100"], "256 KiB to 8 TiB")] {
        let output = recorder.run(&[&["replay"][..], &arguments].concat());
        assert!(output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains(cause));
    }
}
