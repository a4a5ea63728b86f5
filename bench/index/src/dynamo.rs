//! `ConcurrentRadixTreeCompressed` and the cuckoo filter of the crate dynamo-kv-router.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Wake, Waker},
    time::Instant,
};

use dynamo_kv_router::{
    identity::{CacheSemanticsId, DcId, IdentitySource, IndexerDomainId, PoolId, RoutingScopeId},
    indexer::{
        SyncIndexer, WorkerTask, concurrent_radix_tree_compressed::ConcurrentRadixTreeCompressed, cuckoo::*,
    },
    protocols::*,
};
use tokio::sync::oneshot;

use crate::{
    replay::{Queries, Reader, Replay, Times, Writer, nanoseconds_since},
    workload::{Event, Workload},
};

pub fn router_event(event: &Event) -> RouterEvent {
    let ids = event.ids.iter().map(|&id| ExternalSequenceBlockHash(id));
    let block = |(block_hash, &hash)| KvCacheStoredBlockData {
        block_hash,
        tokens_hash: LocalBlockHash(hash),
        mm_extra_info: None,
    };
    let data = if event.is_store() {
        KvCacheEventData::Stored(KvCacheStoreData {
            parent_hash: event.parent.map(ExternalSequenceBlockHash),
            start_position: None,
            blocks: ids.zip(&event.hashes).map(block).collect(),
        })
    } else {
        KvCacheEventData::Removed(KvCacheRemoveData { block_hashes: ids.collect() })
    };
    RouterEvent::new(event.worker as u64, KvCacheEvent { event_id: 0, data, dp_rank: 0 })
}

fn local_hashes(hashes: &[u64]) -> &[LocalBlockHash] {
    const { assert!(size_of::<LocalBlockHash>() == 8 && align_of::<LocalBlockHash>() == 8) };
    // SAFETY: it is a struct of one u64, and of that size. Copying would add to the peer's time.
    unsafe { std::slice::from_raw_parts(hashes.as_ptr().cast(), hashes.len()) }
}

struct TreeReader(Arc<ConcurrentRadixTreeCompressed>, Option<OverlapScores>);

impl Reader for TreeReader {
    fn query(&mut self, hashes: &[u64]) {
        self.1 = Some(self.0.find_matches(local_hashes(hashes), false));
    }

    fn scores(&mut self, scores: &mut [u32]) {
        let answer = self.1.take().expect("an answer").scores;
        answer.into_iter().for_each(|(worker, score)| scores[worker.worker_id as usize] = score);
    }
}

/// The tree takes events only from a channel. To time it on one thread, each event's acknowledgement wakes
/// this, which stops the clock, runs the next query and queues the next event.
struct Driver(Mutex<Driving>);

struct Driving {
    replay: Replay<'static>,
    reader: TreeReader,
    tasks: flume::Sender<WorkerTask>,
    in_flight: Option<(oneshot::Receiver<bool>, Instant)>,
}

/// Dynamo sweeps dead nodes every few minutes. Here that happens outside the timer.
const SWEEP_EVERY_EVENTS: usize = 2000;

impl Wake for Driver {
    fn wake(self: Arc<Self>) {
        let driving = &mut *self.0.lock().expect("no panic");
        if let Some((mut acknowledgement, start)) = driving.in_flight.take() {
            driving.replay.times.writes.push(nanoseconds_since(start));
            assert_eq!(acknowledgement.try_recv(), Ok(true));
        }
        if driving.replay.times.writes.len().is_multiple_of(SWEEP_EVERY_EVENTS) {
            driving.reader.0.run_cleanup_task();
        }
        let Some(event) = driving.replay.next_event(&mut driving.reader) else {
            return driving.tasks.send(WorkerTask::Terminate).expect("the tree listens");
        };
        let (resp, mut acknowledgement) = oneshot::channel();
        let waker = Waker::from(self.clone());
        assert!(Pin::new(&mut acknowledgement).poll(&mut Context::from_waker(&waker)).is_pending());
        driving
            .tasks
            .send(WorkerTask::EventWithAck { event: router_event(event), resp })
            .expect("the tree listens");
        driving.in_flight = Some((acknowledgement, Instant::now()));
    }
}

pub fn tree(workload: &'static Workload) -> Times {
    let replay = Replay::new(workload, Queries::Hashes);
    let (tree, (tasks, queue)) = (Arc::new(ConcurrentRadixTreeCompressed::new()), flume::unbounded());
    let reader = TreeReader(tree.clone(), None);
    let driver = Arc::new(Driver(Mutex::new(Driving { replay, reader, tasks, in_flight: None })));
    driver.clone().wake();
    tree.worker(queue, None).expect("the tree's loop");
    std::mem::take(&mut driver.0.lock().expect("no panic").replay.times)
}

struct LaneReader(GlobalCkfIndexer, Option<GlobalCkfQueryResult>);

impl Reader for LaneReader {
    fn query(&mut self, hashes: &[u64]) {
        self.1 = self.0.find_prefix_matches(local_hashes(hashes)).ok();
    }

    fn scores(&mut self, scores: &mut [u32]) {
        for lane in self.1.take().expect("an answer").lanes().iter().flatten() {
            scores[usize::from(lane.physical_lane())] = lane.prefix_depth();
        }
    }
}

/// Hands each delta straight to the replica.
struct Lane(GlobalCkfLaneIngestor);

impl DcCkfDeltaSink for Lane {
    type Error = Infallible;

    fn enqueue(&mut self, delta: DcCkfDelta) -> Result<(), Infallible> {
        self.0.apply_delta(&delta);
        Ok(())
    }
}

struct Pools {
    lanes: Vec<(DcCkfState, DcCkfPublisher<Lane>)>,
    workers_per_lane: usize,
}

impl Writer for Pools {
    type Input = Option<RouterEvent>;

    fn prepare(&self, event: &Event) -> Self::Input {
        Some(router_event(event))
    }

    fn write(&mut self, event: &mut Self::Input) {
        let event = event.take().expect("an event");
        let (state, publisher) = &mut self.lanes[event.worker_id as usize / self.workers_per_lane];
        if let Some(batch) = state.apply_event(event).into_publication() {
            publisher.publish(batch).expect("published");
        }
    }
}

pub fn filter(workload: &Workload) -> Times {
    let replay = Replay::new(workload, Queries::Lanes);
    let config = CkfConfig::new(workload.lane_blocks());
    let states: Vec<_> = (0..16).map(|_| DcCkfState::new(config).expect("a filter")).collect();
    let (source, consumer, format) =
        (IdentitySource::Explicit, ConsumerInstanceId::new(1), states[0].format());
    let domain =
        IndexerDomainId::new(CacheSemanticsId::new([1; 16], source), RoutingScopeId::new([2; 16], source));
    let pool = |lane: usize| PoolId::new(domain, DcId::new(lane as u64));
    let manifest =
        GlobalCkfManifest::new(consumer, domain, format, std::array::from_fn(|lane| Some(pool(lane))));
    let replica = GlobalCkfIndexer::new(manifest.expect("a manifest"), config.search).expect("a replica");
    let connect = |(lane, mut state): (usize, DcCkfState)| {
        let (identity, lease) =
            (ProducerIdentity::new(pool(lane), 1, 1, format), LaneLease::new(consumer, lane as u8, 1));
        let mut ingestor = replica.claim_lane(lane).expect("a lane");
        ingestor.assign(identity, lease).expect("assigned");
        let mut publisher = DcCkfPublisher::new(identity, 0, Lane(ingestor));
        let snapshot = publisher.snapshot_after_barrier(&mut state, lease).expect("a snapshot");
        publisher.sink_mut().0.install_snapshot(&snapshot);
        (state, publisher)
    };
    let lanes = states.into_iter().enumerate().map(connect).collect();
    replay.run(
        &mut LaneReader(replica, None),
        &mut Pools { lanes, workers_per_lane: workload.workers_per_lane() },
    )
}
