//! What the flight recorder costs, on the cache benchmark's workload. `docs/operating.md` has the method.

// Each benchmark uses a part of what they share.
#[allow(dead_code)]
#[macro_use]
#[path = "../../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../../common/cache.rs"]
mod engine;

mod recorder;

use std::{
    fs,
    time::{Duration, Instant},
};

use common::{Arguments, report::Report};
use engine::{Engine, Scope, Sequence, Settings};
use recorder::{File, Level};

const BLOCKS: usize = 6000;
const AHEAD: usize = 64;
/// 5,000 requests a second.
const PACE: Duration = Duration::from_micros(200);
/// Long enough for several of the writer's rounds.
const SPRINT: Duration = Duration::from_millis(500);

fn sequence(engine: &Engine, ids: &[u64]) -> Sequence {
    let tokens: Vec<u32> = ids.iter().flat_map(|&id| [id as u32, (id >> 32) as u32]).chain([0]).collect();
    engine.sequence(&tokens, &Scope::none()).with_keys()
}

/// The engine thread's time in kvloft's calls, from an empty cache. Keys are made off the clock.
fn replay(requests: &[&[u64]], pace: Option<Duration>) -> Duration {
    let mut engine = Engine::new(Settings { block_tokens: 2, pages: BLOCKS, ..Settings::default() });
    let (mut time, mut due) = (Duration::ZERO, Instant::now());
    for requests in requests.chunks(AHEAD) {
        let ready: Vec<_> = requests.iter().map(|ids| sequence(&engine, ids)).collect();
        let mut start = Instant::now();
        for keys in ready {
            if let Some(pace) = pace {
                time += start.elapsed();
                due += pace;
                // An engine is busy between requests, and does not give up its core.
                while Instant::now() < due {}
                start = Instant::now();
            }
            engine.serve(keys);
        }
        time += start.elapsed();
    }
    time
}

/// The mean of as many replays as fill a sprint.
fn sprint(requests: &[&[u64]]) -> Duration {
    let (start, mut times) = (Instant::now(), Vec::new());
    while start.elapsed() < SPRINT {
        times.push(replay(requests, None));
    }
    times.iter().sum::<Duration>() / times.len() as u32
}

/// The times with the recorder on and off. The sides take turns, and the pair with the median ratio counts,
/// since the machine's speed drifts from one pair to the next.
fn on_and_off(file: &File, level: Level, passes: usize, run: impl Fn() -> Duration) -> [Duration; 2] {
    let pair = |_| {
        file.start(level, 0);
        let on = run();
        recorder::stop();
        [on, run()]
    };
    let mut pairs: Vec<_> = (0..passes).map(pair).collect();
    pairs.sort_by(|a, b| a[0].div_duration_f64(a[1]).total_cmp(&b[0].div_duration_f64(b[1])));
    pairs[passes / 2]
}

/// The seconds that `work` takes, and the process's peak memory meanwhile, in KiB.
fn measured(work: impl FnOnce()) -> [f64; 2] {
    // SAFETY: it only gives free memory back to the system.
    unsafe { libc::malloc_trim(0) };
    fs::write("/proc/self/clear_refs", "5").expect("to reset the peak");
    let start = Instant::now();
    work();
    let (time, status) = (start.elapsed(), fs::read_to_string("/proc/self/status").expect("the status"));
    let peak = status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    [time.as_secs_f64(), peak.expect("the peak")]
}

/// For reading and then for pruning: nanoseconds a record, and peak memory.
fn read_and_prune(records: usize) -> [[f64; 2]; 2] {
    const SESSIONS: usize = 10;
    const BETWEEN_FLUSHES: usize = 10_000;
    let file = File::new();
    for _ in 0..SESSIONS {
        file.start(Level::Full, u64::MAX);
        for _ in 0..records / SESSIONS / BETWEEN_FLUSHES {
            (0..BETWEEN_FLUSHES).for_each(|_| recorder::mark());
            recorder::flush();
        }
    }
    recorder::stop();
    let read = measured(|| assert_eq!(file.count(c"mark"), records));
    let prune = measured(|| assert_eq!(file.prune(1), SESSIONS as u64 - 1));
    assert_eq!(file.count(c"mark"), records / SESSIONS);
    [read, prune].map(|[seconds, peak]| [1e9 * seconds / records as f64, peak])
}

fn main() -> anyhow::Result<()> {
    let (arguments, requests) = Arguments::read("scripts/bench records")?;
    let ids = requests.iter().map(|request| &request.hash_ids[..request.hash_ids.len().min(BLOCKS)]);
    let ids: Vec<_> = ids.filter(|ids| !ids.is_empty()).collect();
    let blocks: usize = ids.iter().map(|ids| ids.len()).sum();
    let per_block = |time: Duration| time.as_nanos() as f64 / blocks as f64;
    let (mut report, scale) = (Report::new(arguments.json), if arguments.quick { 1 } else { 2 });
    let wanted = |case: &'static str| case.contains(&arguments.only).then_some(case);

    if let Some(case) = wanted("basic level, flat out") {
        let file = File::new();
        let times = on_and_off(&file, Level::Basic, 20 * scale + 1, || sprint(&ids));
        assert!(file.count(c"counters") > 0, "nothing was recorded");
        report.row(case, "time", "off-basic", times.map(per_block));
    }
    if let Some(case) = wanted("full level, 5000 requests a second") {
        let (file, passes) = (File::new(), 4 * scale + 1);
        let times = on_and_off(&file, Level::Full, passes, || replay(&ids, Some(PACE)));
        assert_eq!(file.count(c"request"), passes * ids.len(), "records were dropped");
        report.row(case, "time", "off-full", times.map(per_block));
    }
    if let Some(case) = wanted("10 million records against 1").filter(|_| !arguments.quick) {
        let [large, small] = [10_000_000, 1_000_000].map(read_and_prune);
        for (work, metrics) in
            [["read-time", "read-KiB"], ["prune-time", "prune-KiB"]].into_iter().enumerate()
        {
            for (figure, metric) in metrics.into_iter().enumerate() {
                report.row(case, metric, "report:small-file", [large[work][figure], small[work][figure]]);
            }
        }
    }
    report.finish();
    Ok(())
}
