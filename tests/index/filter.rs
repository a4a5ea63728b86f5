//! The cuckoo filter and its replicas.

use std::{collections::HashMap, sync::Arc};

use fastrand::Rng;
use kvloft::{
    ErrorKind,
    event::Tier,
    index::{
        self, Index,
        filter::{DEFAULT_SEED, Filter, Kind, Options, Replica},
    },
    key::routing::{Prompt, chain_after},
};

use crate::{WORKER, store};

fn open(blocks: usize) -> Filter {
    Filter::new(Options::new(blocks)).unwrap()
}

fn message(filter: &Filter, kind: Kind) -> Vec<u8> {
    filter.publish(kind).unwrap().unwrap()
}

/// What lies between a message's header and its checksum.
fn body(message: &[u8]) -> &[u8] {
    &message[40..message.len() - 8]
}

fn buckets(filter: &Filter) -> Vec<[u16; 4]> {
    bytemuck::pod_collect_to_vec(body(&message(filter, Kind::Snapshot)))
}

pub fn fingerprints(filter: &Filter) -> usize {
    buckets(filter).as_flattened().iter().filter(|&&fingerprint| fingerprint != 0).count()
}

fn replica_of(filter: &Filter) -> Replica {
    let replica = Replica::new(16, DEFAULT_SEED).unwrap();
    replica.apply(0, &message(filter, Kind::Snapshot)).unwrap();
    replica
}

/// A prompt of one block has its hash as its key.
fn has(replica: &Replica, lane: usize, key: u64) -> bool {
    replica.query(Prompt::Hashes(&[key])).unwrap().blocks[lane] == 1
}

fn keys(seed: u64, count: usize) -> Vec<u64> {
    let mut random = Rng::with_seed(seed);
    (0..count).map(|_| random.u64(..)).collect()
}

/// The vectors are dynamo-kv-router's, for 512 buckets.
#[test]
fn addresses_are_dynamos() {
    for (key, fingerprint, first, second) in
        [(14643705804678351452, 0xe164, 217, 248), (4945711292740353085, 0xb44c, 60, 457)]
    {
        let filter = open(1600);
        filter.insert(&[key]).unwrap();
        assert_eq!(buckets(&filter)[first], [fingerprint, 0, 0, 0]);
        filter.remove(&[key]).unwrap();
        // Others fill the first bucket, so that the key takes its second.
        for other in 0.. {
            filter.insert(&[other]).unwrap();
            let table = buckets(&filter);
            if table[first][3] != 0 {
                break;
            } else if table.as_flattened().iter().filter(|&&slot| slot != 0).count()
                > table[first].iter().filter(|&&slot| slot != 0).count()
            {
                filter.remove(&[other]).unwrap();
            }
        }
        filter.insert(&[key]).unwrap();
        assert_eq!(buckets(&filter)[second], [fingerprint, 0, 0, 0]);
    }
}

#[test]
fn a_failed_insert_changes_nothing_and_emits_nothing() {
    for max_kicks in [0, 1, 7, 500] {
        let filter = Filter::new(Options { max_kicks, ..Options::new(200) }).unwrap();
        let (mut held, mut failures) = (Vec::new(), 0);
        for key in keys(1, 400) {
            filter.publish(Kind::Delta).unwrap();
            let before = message(&filter, Kind::Snapshot);
            let Err(stopped) = filter.insert(&[key]) else {
                held.push(key);
                continue;
            };
            failures += 1;
            assert_eq!((stopped.done, stopped.error.kind()), (0, ErrorKind::NoSpace));
            assert_eq!(message(&filter, Kind::Snapshot), before);
            assert_eq!(filter.publish(Kind::Delta).unwrap(), None);
        }
        assert!(failures >= 400 - 256);
        filter.remove(&held).unwrap();
        assert_eq!(fingerprints(&filter), 0);
    }
}

#[test]
fn one_seed_gives_one_table() {
    let table = |seed| {
        let filter = Filter::new(Options { seed, ..Options::new(3000) }).unwrap();
        filter.insert(&keys(2, 3700)).unwrap();
        buckets(&filter)
    };
    assert!(table(5) == table(5) && table(5) != table(6));
}

#[test]
fn only_the_first_owner_inserts_and_only_the_last_removes() {
    let filter = open(100);
    let changes = || filter.publish(Kind::Delta).unwrap().map_or(0, |delta| body(&delta).len() / 12);
    assert_eq!([(); 2].map(|()| filter.insert(&[7]).map(|()| changes()).unwrap()), [1, 0]);
    assert_eq!([(); 2].map(|()| filter.remove(&[7]).map(|()| changes()).unwrap()), [0, 1]);
    assert_eq!(filter.remove(&[7]).unwrap_err().error.kind(), ErrorKind::Invalid);
    filter.insert(&[8]).unwrap();
    filter.remove(&[8]).unwrap();
    assert_eq!(changes(), 0);
}

#[test]
fn a_key_never_removes_another_with_its_fingerprint() {
    let filter = open(1);
    filter.insert(&[0]).unwrap();
    let replica = replica_of(&filter);
    let double = (1..).find(|&key| has(&replica, 0, key)).unwrap();
    assert!(filter.remove(&[double]).is_err() && fingerprints(&filter) == 1);
    filter.insert(&[0, double]).unwrap();
    filter.remove(&[double]).unwrap();
    assert!(filter.remove(&[double]).is_err() && has(&replica_of(&filter), 0, 0));
    assert_eq!(filter.remove(&[0, 0, 0]).unwrap_err().done, 2);
}

#[test]
fn a_replica_equals_its_producer_after_any_run_of_deltas() {
    let (filter, mut random, pool) = (open(400), Rng::with_seed(3), keys(4, 480));
    let (replica, mut owners) = (replica_of(&filter), HashMap::<u64, u32>::new());
    replica.apply(1, &message(&filter, Kind::Snapshot)).unwrap();
    // Lanes 0 and 1 follow the deltas, and lane 1 also takes snapshots in the middle of a window.
    let mut mirror = buckets(&filter);
    for _ in 0..400 {
        for _ in 0..random.usize(..60) {
            let key = pool[random.usize(..pool.len())];
            let count = owners.entry(key).or_default();
            if random.bool() && filter.insert(&[key]).is_ok() {
                *count += 1;
            } else {
                assert_eq!(filter.remove(&[key]).is_ok(), *count > 0);
                *count = count.saturating_sub(1);
            }
            if random.usize(..100) == 0 {
                replica.apply(1, &message(&filter, Kind::Snapshot)).unwrap();
            }
        }
        let Some(delta) = filter.publish(Kind::Delta).unwrap() else { continue };
        [0, 1, 0].into_iter().for_each(|lane| replica.apply(lane, &delta).unwrap());
        for change in body(&delta).chunks(12) {
            mirror[bytemuck::pod_read_unaligned::<u32>(&change[..4]) as usize] =
                bytemuck::pod_read_unaligned(&change[4..]);
        }
        assert_eq!(mirror, buckets(&filter));
        let fresh = replica_of(&filter);
        for &key in &pool {
            assert_eq!([has(&replica, 0, key), has(&replica, 1, key)], [has(&fresh, 0, key); 2]);
            assert!(has(&replica, 0, key) || owners.get(&key).is_none_or(|&count| count == 0));
        }
    }
}

#[test]
fn a_gap_or_damage_takes_one_lane_offline_until_a_snapshot() {
    let (replica, hashes) = (Replica::new(16, DEFAULT_SEED).unwrap(), keys(5, 60));
    let chain: Vec<u64> = chain_after(None, &hashes).collect();
    let filters: Vec<Filter> = (0..16).map(|lane| open(100 << (lane % 3))).collect();
    for (lane, filter) in filters.iter().enumerate() {
        replica.apply(lane, &message(filter, Kind::Snapshot)).unwrap();
        filter.insert(&chain[..3 * lane]).unwrap();
        // These lie past a hole.
        filter.insert(&chain[3 * lane + 1..]).unwrap();
        replica.apply(lane, &message(filter, Kind::Delta)).unwrap();
    }
    let whole = replica.query(Prompt::Hashes(&hashes)).unwrap();
    assert_eq!((whole.online, whole.blocks), (0xFFFF, std::array::from_fn(|lane| 3 * lane as u32)));

    let next_delta = |key| filters[5].insert(&[key]).map(|()| message(&filters[5], Kind::Delta)).unwrap();
    let faults: [(&dyn Fn() -> Vec<u8>, ErrorKind); 5] = [
        (&|| [next_delta(1), next_delta(2)][1].clone(), ErrorKind::Stale),
        (&|| [next_delta(3), message(&filters[5], Kind::Heartbeat)][1].clone(), ErrorKind::Stale),
        (&|| message(&open(400), Kind::Heartbeat), ErrorKind::Stale),
        (&|| next_delta(4)[..55].to_vec(), ErrorKind::Damaged),
        (
            &|| message(&Filter::new(Options { seed: 1, ..Options::new(9) }).unwrap(), Kind::Snapshot),
            ErrorKind::Mismatch,
        ),
    ];
    for (key, (fault, kind)) in (10..).zip(faults) {
        assert_eq!(replica.apply(5, &fault()).unwrap_err().kind(), kind);
        assert_eq!(replica.apply(5, &next_delta(key)).unwrap_err().kind(), ErrorKind::Stale);
        let mut expected = whole;
        (expected.online, expected.blocks[5]) = (0xFFFF & !(1 << 5), 0);
        assert_eq!(replica.query(Prompt::Hashes(&hashes)).unwrap(), expected);
        replica.apply(5, &message(&filters[5], Kind::Snapshot)).unwrap();
        assert_eq!(replica.query(Prompt::Hashes(&hashes)).unwrap(), whole);
    }
}

#[test]
fn at_capacity_nothing_is_missed_and_one_stranger_in_ten_thousand_passes() {
    let (capacity, strangers) = (52_428, 2_000_000);
    let (filter, held) = (open(capacity), keys(6, capacity));
    filter.insert(&held).unwrap();
    assert!(message(&filter, Kind::Snapshot).len() < 3 * capacity);
    let replica = replica_of(&filter);
    assert!(held.iter().all(|&key| has(&replica, 0, key)));
    let rate =
        keys(7, strangers).into_iter().filter(|&key| has(&replica, 0, key)).count() as f64 / strangers as f64;
    // Two buckets of four slots, 80% full, and 65,535 fingerprints: 9.8e-5.
    assert!((7e-5..1.3e-4).contains(&rate), "{rate}");
}

#[test]
fn blocks_that_found_no_room_go_in_when_there_is() {
    let filter = Arc::new(open(100));
    let index =
        Index::new(index::Options { filter: Some(filter.clone()), ..index::Options::new(16) }).unwrap();
    let (early, late) = (keys(8, 200), keys(9, 90));
    store(&index, WORKER, &early, &early);
    store(&index, WORKER, &late, &late);
    assert_eq!(index.stats(None).unwrap().filter_omitted_blocks, 290 - fingerprints(&filter));
    index.remove(WORKER, Tier::Device, &early).unwrap();
    assert_eq!((index.stats(None).unwrap().filter_omitted_blocks, fingerprints(&filter)), (0, 90));
    assert_eq!(replica_of(&filter).query(Prompt::Hashes(&late)).unwrap().blocks[0], 90);
}
