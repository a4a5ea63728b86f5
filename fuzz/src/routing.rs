//! Engines' events, index dumps and filter messages.

use std::sync::LazyLock;

use kvloft::{
    event::{self, Tier, Worker},
    index::{
        Index, Options, Position,
        filter::{self, DEFAULT_SEED, Filter, Kind, Replica},
    },
    key::routing::{Prompt, chain_after},
};

use crate::{Target, sealed, unsealed};

const BLOCK_TOKENS: usize = 16;
const WORKER: Worker = Worker { id: 1, rank: 0 };
const STREAMS: [&[u8]; 4] = [
    include_bytes!("../../tests/index/events/0-vllm.msgpack"),
    include_bytes!("../../tests/index/events/1-vllm-bytes.msgpack"),
    include_bytes!("../../tests/index/events/2-vllm-array.msgpack"),
    include_bytes!("../../tests/index/events/3-sglang.msgpack"),
];
const HASHES: [u64; 6] = [1, 2, 3, 4, 5, 6];

fn options() -> Options {
    Options { max_bytes: 16 << 20, count_copies: true, ..Options::new(BLOCK_TOKENS) }
}

fn batches(mut stream: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || stream.split_off(..event::first_batch_len(stream).ok()?))
}

/// Whatever an index has taken in, it dumps, loads, takes a new worker and empties as any other does.
fn check_sound(index: &Index) {
    let copy = Index::load(options(), &index.dump().unwrap()).unwrap();
    assert_eq!(copy.stats(None).unwrap().blocks, index.stats(None).unwrap().blocks);

    let (newcomer, mut rows) = (Worker { id: 0x5eed_0123_4567_89ab, rank: 77 }, Vec::new());
    index.remove_worker(newcomer.id, None).unwrap();
    index.insert(newcomer, Tier::Device, None, &HASHES, Prompt::Hashes(&HASHES)).unwrap();
    index.remove_worker(WORKER.id, None).unwrap();
    index.overlaps(Prompt::Hashes(&HASHES), &mut rows).unwrap();
    assert!(rows.iter().any(|row| row.worker() == newcomer && row.blocks == [6; 3]));
    assert!(rows.iter().all(|row| row.worker_id != WORKER.id));
}

/// Batches that lie end to end.
pub const EVENTS: Target = Target {
    name: "events",
    run: |input| {
        let index = Index::new(options()).unwrap();
        let _ = event::decode(input);
        let reports: Vec<_> =
            batches(input).map(|batch| index.apply(WORKER, Position::Unnumbered, batch)).collect();
        let holds_blocks = index.stats(None).unwrap().blocks != [0; 3];
        check_sound(&index);
        holds_blocks && reports.iter().all(|report| report.as_ref().is_ok_and(|report| report.rejected == 0))
    },
    samples: || STREAMS.map(|stream| batches(stream).take(6).collect::<Vec<_>>().concat()).into(),
};

pub const DUMP: Target = Target {
    name: "dump",
    run: |input| Index::load(options(), &sealed(input)).inspect(check_sound).is_ok(),
    samples: || {
        let index = Index::new(options()).unwrap();
        for (id, tier) in (1..).zip([Tier::Device, Tier::Host, Tier::Device]) {
            let (worker, hashes) = (Worker { id, rank: 0 }, [1, 2, 3, 3 + id, 5]);
            for _ in 0..id {
                index.insert(worker, tier, None, &HASHES[..5], Prompt::Hashes(&hashes)).unwrap();
            }
            index.remove(worker, tier, &[2]).unwrap();
        }
        let small = index.dump().unwrap();
        for batch in batches(STREAMS[0]).take(4) {
            index.apply(WORKER, Position::Unnumbered, batch).unwrap();
        }
        vec![unsealed(small), unsealed(index.dump().unwrap())]
    },
};

/// A filter's snapshot, a heartbeat, and the next delta.
static MESSAGES: LazyLock<[Vec<u8>; 3]> = LazyLock::new(|| {
    let filter = Filter::new(filter::Options::new(20)).unwrap();
    filter.insert(&chain_after(None, &HASHES).collect::<Vec<_>>()).unwrap();
    let [snapshot, heartbeat] = [Kind::Snapshot, Kind::Heartbeat].map(|kind| filter.publish(kind));
    filter.insert(&[7, 8, 9]).unwrap();
    [snapshot, heartbeat, filter.publish(Kind::Delta)].map(|message| message.unwrap().unwrap())
});

/// A message spoils at most its own lane, and a snapshot mends that.
pub const FILTER: Target = Target {
    name: "filter",
    run: |input| {
        let replica = Replica::new(BLOCK_TOKENS, DEFAULT_SEED).unwrap();
        let query = || replica.query(Prompt::Hashes(&HASHES)).unwrap();
        (0..2).for_each(|lane| replica.apply(lane, &MESSAGES[0]).unwrap());
        let is_taken = replica.apply(1, &sealed(input)).is_ok();
        assert_eq!((query().online, query().blocks[0]), (1 | u32::from(is_taken) << 1, 6));
        replica.retire(1).and_then(|()| replica.apply(1, &MESSAGES[0])).unwrap();
        assert_eq!(query().blocks[..2], [6, 6]);
        is_taken
    },
    samples: || MESSAGES.clone().map(unsealed).into(),
};
