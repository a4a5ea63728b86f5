//! Event batches in every form, bad events, and the order of batches.

use kvloft::{
    ErrorKind,
    event::{Fault, Tier, Worker},
    index::{Index, Options, Outcome, Position, Report},
    key::routing::{BlockMedia, Prompt, SeedTerm, Tokens, media_hash},
};
use rmpv::Value::{self, Nil};

use crate::{WORKER, overlaps};

/// One of each width that msgpack has.
const TOKENS: [u32; 7] = [1, 200, 60_000, u32::MAX, 127, 128, 9];

macro_rules! list {
    ($($item:expr),* $(,)?) => { Value::Array(vec![$(Value::from($item)),*]) };
}

macro_rules! map {
    ($($name:ident: $value:expr),* $(,)?) => {
        Value::Map(vec![$((stringify!($name).into(), Value::from($value))),*])
    };
}

fn tokens(blocks: std::ops::Range<usize>) -> Value {
    TOKENS[2 * blocks.start..2 * blocks.end].iter().copied().collect()
}

/// A named store, with more fields. Each block's id is its position.
fn stored(blocks: std::ops::Range<usize>, more: Value) -> Value {
    let parent = blocks.start.checked_sub(1).map_or(Nil, Value::from);
    let ids: Value = blocks.clone().collect();
    let event =
        map! { type: "BlockStored", block_hashes: ids, parent_block_hash: parent, token_ids: tokens(blocks) };
    Value::Map([event.as_map().unwrap().clone(), more.as_map().unwrap().clone()].concat())
}

fn encode(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, value).unwrap();
    bytes
}

fn open() -> Index {
    Index::new(Options::new(2)).unwrap()
}

fn apply(index: &Index, events: Value) -> Report {
    index.apply(WORKER, Position::Unnumbered, &encode(&list![0.5, events])).unwrap()
}

fn held_of(index: &Index, tokens: Tokens<'_>) -> [u32; 3] {
    overlaps(index, Prompt::Tokens(tokens)).first().map_or([0; 3], |row| row.blocks)
}

fn held(index: &Index) -> [u32; 3] {
    held_of(index, Tokens::plain(&TOKENS))
}

#[test]
fn every_envelope_is_read() {
    let events = || list![stored(0..3, map! {})];
    for (envelope, rank) in [
        (list![0.5, events()], 7),
        (list![0.5, events(), Nil], 7),
        (list![1, events(), 2], 2),
        (list![0.5_f32, events(), 3, "later", map! { more: list![1] }], 3),
        (map! { ts: 0.5, data_parallel_rank: 4, events: events(), more: Value::Ext(1, vec![0; 3]) }, 4),
        (map! { events: events(), attn_dp_rank: 5 }, 5),
    ] {
        let index = open();
        let report =
            index.apply(Worker { id: 1, rank: 7 }, Position::Numbered(0), &encode(&envelope)).unwrap();
        assert_eq!((report.worker.rank, report.applied, held(&index)), (rank, 1, [3; 3]), "{envelope}");
    }
}

#[test]
fn every_type_of_id_names_a_block() {
    let digest = |first: u8| Value::Binary([vec![first], vec![0; 31]].concat());
    for [first, second, third] in [
        [0.into(), u64::MAX.into(), 5.into()],
        [(-1).into(), i64::MIN.into(), (-200).into()],
        [digest(1), digest(2), Value::Binary(Vec::new())],
        ["a", "b", "c"].map(Value::from),
    ] {
        let index = open();
        let head = list!["BlockStored", list![first, second.clone()], Nil, tokens(0..2), 2];
        let tail = list![
            "BlockStored",
            list![third],
            second.clone(),
            tokens(2..3),
            2,
            Nil,
            "GPU",
            Nil,
            Nil,
            0,
            Nil,
            Nil,
            "LOCAL",
            Nil,
            1
        ];
        assert_eq!((apply(&index, list![head, tail]).applied, held(&index)), (2, [3; 3]));
        apply(&index, list![list!["BlockRemoved", list!["unknown", second]]]);
        assert_eq!((held(&index), index.stats(None).unwrap().counters.unknown_removals), ([1; 3], 1));
        apply(&index, list![list!["AllBlocksCleared"]]);
        assert_eq!(index.stats(None).unwrap().blocks, [0; 3]);
    }
}

#[test]
fn a_bad_event_is_named_and_costs_only_itself() {
    for (bad, fault, cause) in [
        (list!["BlockStored", list![0], 0, tokens(1..2), 2], Fault::OwnParent, "its own parent"),
        (list!["BlockStored", list![8, 8], 0, tokens(1..3), 2], Fault::OwnParent, "its own parent"),
        (list!["BlockStored", list![8], 99, tokens(1..2), 2], Fault::UnknownParent, "0x63 is unknown"),
        (list!["BlockStored", list![8], 0, tokens(1..3), 4], Fault::Misfit, "4 tokens do not fit 1 ids"),
        (list!["BlockStored", list![8], 0, list![1, -1], 2], Fault::Malformed, "a token"),
        (list!["BlockStored", list![8], 0, list![1, 1_u64 << 32], 2], Fault::Malformed, "too large"),
        (list!["BlockStored", list![0.5], 0, tokens(1..2), 2], Fault::Malformed, "block_hashes"),
        (map! { type: "BlockRemoved" }, Fault::Malformed, "no block_hashes"),
        (Value::from(7), Fault::Malformed, "no type"),
    ] {
        let index = open();
        let report = apply(&index, list![stored(0..1, map! {}), bad, stored(1..3, map! {})]);
        let message = report.first_rejection.unwrap().to_string();
        assert!(message.starts_with("event 1: ") && message.contains(cause), "{message}");
        assert_eq!((report.applied, report.rejected, held(&index)), (2, 1, [3; 3]));
        let stats = index.stats(None).unwrap();
        assert_eq!((stats.counters.rejected[fault as usize], stats.blocks[0]), (1, 3));
    }
}

#[test]
fn tiers_continue_each_other_and_the_rest_is_skipped() {
    let index = open();
    let report = apply(
        &index,
        list![
            stored(0..1, map! { session_id: "s", later: list![map! { deep: true }] }),
            stored(1..2, map! { medium: "CPU_PINNED" }),
            stored(2..3, map! { medium: "NVME" }),
            stored(1..3, map! { medium: "SHARED" }),
            stored(1..3, map! { locality: "REMOTE" }),
            map! { block_hashes: 5, type: "BlockPinned" },
            list!["Heartbeat", 1],
        ],
    );
    assert_eq!((report.applied, report.skipped, held(&index)), (3, 4, [1, 2, 3]));
}

#[test]
fn only_groups_that_keep_a_prefix_count_even_after_a_reload() {
    let index = open();
    let window = stored(0..3, map! { group_idx: 0, kv_cache_spec_kind: "sliding_window" });
    apply(&index, list![window, stored(0..2, map! { group_idx: 1, kv_cache_spec_kind: "full_attention" })]);
    let index = Index::load(Options::new(2), &index.dump().unwrap()).unwrap();
    for (group, blocks) in [(0, 2), (2, 2), (1, 1)] {
        apply(&index, list![list!["BlockRemoved", list![1], "GPU", group]]);
        assert_eq!(held(&index), [blocks; 3]);
    }
}

#[test]
fn adapters_salts_media_and_eagle_keep_blocks_apart() {
    let (plain, image) = (Tokens::plain(&TOKENS), "ab".repeat(32));
    let (lora, salt, image) = (SeedTerm::lora(b"red"), SeedTerm::salt(b"red"), image.as_str());
    let media = [0, 1].map(|block| BlockMedia { block, hash: media_hash(image.as_bytes()) });
    let (rest, red) = (|more| stored(2..3, more), || map! { lora_name: "red" });
    let with_keys = |keys| list![stored(0..2, map! { extra_keys: keys }), rest(map! {})];
    let marker = format!("{:016x}{:048}", media[0].hash, 0);
    let pairs: Value = TOKENS.windows(2).map(|pair| list![pair[0], pair[1]]).collect();
    let both = map! { lora_name: "red", extra_keys: list![list!["red", "red"], list!["red"]] };
    let sglang =
        list!["BlockStored", list![0, 1], Nil, tokens(0..2), 2, Nil, Nil, map! { cache_salt: "red" }];
    for (events, prompt) in [
        (list![stored(0..2, red()), rest(red())], Tokens { lora, ..plain }),
        (list![stored(0..3, map! { lora_id: 4 })], Tokens { lora: SeedTerm::lora(b"4"), ..plain }),
        (list![stored(0..2, both), rest(red())], Tokens { lora, salt, ..plain }),
        (list![stored(0..2, map! { cache_salt: "red" }), rest(map! {})], Tokens { salt, ..plain }),
        (list![sglang, rest(map! {})], Tokens { salt, ..plain }),
        (with_keys(list![list!["red"], Nil]), Tokens { salt, ..plain }),
        (with_keys(list![list!["dynamo-cache-salt:red"], Nil]), Tokens { salt, ..plain }),
        (
            with_keys(list![list![list![image, 1], "red"], list![list![image, -1]]]),
            Tokens { salt, media: &media, ..plain },
        ),
        (with_keys(list![list![image], list![image]]), Tokens { media: &media, ..plain }),
        (with_keys(list![list![marker], Nil]), Tokens { media: &media[..1], ..plain }),
        (list![list!["BlockStored", list![0, 1, 2], Nil, pairs, 2]], Tokens { eagle: true, ..plain }),
    ] {
        let (index, shown) = (open(), events.to_string());
        apply(&index, events);
        assert_eq!((held_of(&index, prompt), held(&index)), ([3; 3], [0; 3]), "{shown}");
    }
}

#[test]
fn a_gap_waits_for_a_replay_or_a_restart() {
    let options = Options { count_copies: true, ..Options::new(2) };
    let index = Index::new(options.clone()).unwrap();
    let offer = |index: &Index, position, block: usize| {
        let report = index
            .apply(WORKER, position, &encode(&list![0, list![stored(block..block + 1, map! {})]]))
            .unwrap();
        (report.outcome, report.next_sequence, held(index)[0])
    };
    assert_eq!(offer(&index, Position::Numbered(0), 0), (Outcome::Applied, 1, 1));
    assert_eq!(offer(&index, Position::Numbered(2), 2), (Outcome::Gap, 1, 1));
    let index = Index::load(options, &index.dump().unwrap()).unwrap();
    assert_eq!(offer(&index, Position::Numbered(1), 1), (Outcome::Applied, 2, 2));
    assert_eq!(offer(&index, Position::Numbered(2), 2), (Outcome::Applied, 3, 3));
    assert_eq!(offer(&index, Position::Numbered(2), 2), (Outcome::Repeated, 3, 3));
    index.remove(WORKER, Tier::Device, &[2]).unwrap();
    assert_eq!(held(&index)[0], 2, "the repeated batch added a copy");
    assert_eq!(offer(&index, Position::Restart(40), 0), (Outcome::Applied, 41, 1));
}

#[test]
fn broken_msgpack_is_refused_whole() {
    let keys = map! { extra_keys: list![list![list!["image", 0], "salt"], Nil] };
    let (index, batch) = (open(), encode(&list![0.5, list![stored(0..2, keys), stored(2..3, map! {})], 0]));
    let (deep, endless) = (vec![0x91; 1 << 20], b"\x92\x00\x91\x92\xacBlockRemoved\xdd\xff\xff\xff\xff");
    for payload in (0..batch.len()).map(|len| &batch[..len]).chain([&deep[..], endless, &batch.repeat(2)]) {
        assert_eq!(
            index.apply(WORKER, Position::Numbered(0), payload).unwrap_err().kind(),
            ErrorKind::Invalid
        );
    }
    let stats = index.stats(None).unwrap();
    assert_eq!((stats.workers, stats.counters.unreadable_batches), (0, batch.len() as u64 + 3));

    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let mut changed = batch.clone();
        (0..random.usize(1..4)).for_each(|_| changed[random.usize(..batch.len())] = random.u8(..));
        let result = index.apply(WORKER, Position::Restart(0), &changed);
        assert!(result.is_ok() || result.unwrap_err().kind() == ErrorKind::Invalid);
    }
}
