//! kvloft's index and filter beside kv-index and dynamo-kv-router. `docs/routing.md` has the method.

#[macro_use]
#[path = "../../common/mod.rs"]
mod common;

mod abi;
#[cfg(test)]
mod agreement;
mod concurrent;
mod decoding;
mod dynamo;
#[cfg(test)]
mod emitted;
// The test uses a part of it.
#[cfg(test)]
#[allow(dead_code)]
#[path = "../../common/cache.rs"]
mod engine;
mod ours;
mod replay;
mod smg;
mod workload;

use common::{Arguments, report::Report, trace};
use replay::{Queries, Times};
use trace::Request;
use workload::{Settings, Workload};

struct Bench {
    arguments: Arguments,
    report: Report,
}

fn total(times: &[u32]) -> f64 {
    times.iter().copied().map(f64::from).sum()
}

fn figure(metric: &str, times: &Times, workload: &Workload) -> f64 {
    match metric {
        "write" => total(&times.writes) / workload.written_blocks as f64,
        "query" | "query-tokens" => total(&times.queries) / times.queries.len() as f64,
        "memory" => times.heap_bytes as f64 / workload.resident_blocks as f64,
        "slowest-write" => times.writes.iter().copied().max().map_or(0.0, f64::from),
        "query-p99" => {
            f64::from(*times.queries.clone().select_nth_unstable(times.queries.len() * 99 / 100).1)
        }
        _ => unreachable!("no such metric"),
    }
}

fn cluster(workers: usize, block_tokens: usize) -> Settings {
    let capacity_tokens = match workers {
        ..=16 => 1 << 20,
        17..=128 => 1 << 18,
        _ => 1 << 16,
    };
    Settings { workers, block_tokens, capacity_tokens, ..Settings::default() }
}

impl Bench {
    fn passes(&self) -> usize {
        if self.arguments.quick { 2 } else { 4 }
    }

    /// The subjects take turns, so that a slow spell of the machine falls on all of them.
    fn best_of<const N: usize>(&self, passes: usize, subjects: [&dyn Fn() -> Times; N]) -> [Times; N] {
        (1..passes).fold(subjects.map(|run| run()), |mut best, _| {
            std::array::from_fn(|at| std::mem::take(&mut best[at]).keep_best(subjects[at]()))
        })
    }

    fn rows(
        &mut self,
        case: &str,
        workload: &Workload,
        against: &'static str,
        metrics: &[&'static str],
        times: [&Times; 2],
    ) {
        for metric in metrics {
            self.report.row(case, metric, against, times.map(|times| figure(metric, times, workload)));
        }
    }

    fn workload(&self, case: &str, requests: &[Request], settings: Settings) -> Option<Workload> {
        case.contains(&self.arguments.only).then(|| Workload::new(requests, settings))
    }

    fn main_case(&mut self, requests: &[Request], workers: usize, block_tokens: usize) {
        const TARGETED: &[&str] = &["write", "query", "memory"];
        const TAILS: &[&str] = &["query-p99", "slowest-write"];
        let case = &format!("{workers} workers, {block_tokens}-token blocks");
        let Some(workload) = self.workload(case, requests, cluster(workers, block_tokens)) else { return };
        // Dynamo's tree is driven from a waker, which cannot borrow.
        let workload = &*Box::leak(Box::new(workload));
        let (hashes, tokens) = (Queries::Hashes, Queries::Tokens);
        let [index, chain, tree] = self.best_of(
            self.passes(),
            [&|| ours::index(workload, hashes), &|| smg::index(workload, hashes), &|| dynamo::tree(workload)],
        );
        self.rows(case, workload, "chain-index", TARGETED, [&index, &chain]);
        self.rows(case, workload, "crtc", TARGETED, [&index, &tree]);
        self.rows(case, workload, "report:chain-index", TAILS, [&index, &chain]);
        self.rows(case, workload, "report:crtc", TAILS, [&index, &tree]);
        let passes = self.passes() / 2;
        let times =
            self.best_of(passes, [&|| ours::index(workload, tokens), &|| smg::index(workload, tokens)]);
        self.rows(case, workload, "chain-index", &["query-tokens"], times.each_ref());
        let times = self.best_of(passes, [&|| ours::filter(workload), &|| dynamo::filter(workload)]);
        self.rows(case, workload, "ckf", &["write", "query"], times.each_ref());
    }

    fn stress_case(&mut self, case: &str, requests: &[Request], settings: Settings) {
        let Some(workload) = &self.workload(case, requests, settings) else { return };
        let (index, chain) =
            (|| ours::index(workload, Queries::Hashes), || smg::index(workload, Queries::Hashes));
        let times = self.best_of(self.passes(), [&index, &chain]);
        self.rows(case, workload, "chain-index-stress", &["write", "query", "memory"], times.each_ref());
    }

    /// The median pass counts here, since the shortest would be one in which the threads hardly met.
    fn contended_case(&mut self, requests: &[Request]) {
        let case = "a writer beside a reader";
        let Some(workload) = &self.workload(case, requests, cluster(16, 64)) else { return };
        let passes: Vec<_> =
            (0..=self.passes()).map(|_| [ours::contended(workload), smg::contended(workload)]).collect();
        let median = |figure: fn(&concurrent::Contended) -> f64| {
            [0, 1].map(|side| {
                let mut figures: Vec<f64> = passes.iter().map(|pass| figure(&pass[side])).collect();
                *figures.select_nth_unstable_by(passes.len() / 2, f64::total_cmp).1
            })
        };
        self.report.row(case, "write", "chain-index-stress", median(|run| run.write_ns_per_block));
        self.report.row(case, "query", "chain-index-stress", median(|run| run.query_ns));
    }

    fn decoding_case(&mut self, requests: &[Request]) {
        let case = "vLLM batches";
        let Some(workload) = self.workload(case, &requests[..requests.len().min(2000)], cluster(4, 16))
        else {
            return;
        };
        let batches = decoding::Batches::new(&workload);
        let passes: Vec<_> = (0..self.passes()).map(|_| [batches.ours(), batches.dynamo()]).collect();
        for (at, metric) in ["decode", "ingest"].into_iter().enumerate() {
            let best = [0, 1].map(|side| passes.iter().map(|pass| pass[side][at]).fold(f64::MAX, f64::min));
            self.report.row(case, metric, "report:dynamo-decoder", best);
        }
    }
}

fn main() -> anyhow::Result<()> {
    let (arguments, requests) = Arguments::read("scripts/bench index")?;
    let requests = &requests;
    let mut bench = Bench { report: Report::new(arguments.json), arguments };
    for (workers, block_tokens) in [(16, 16), (128, 16), (16, 64), (128, 64)] {
        bench.main_case(requests, workers, block_tokens);
    }
    bench.stress_case("one block an event", requests, Settings { one_block_events: true, ..cluster(16, 64) });
    let shared: Vec<_> = requests.iter().map(|request| request.behind_shared_prefix(32)).collect();
    bench.stress_case("a long prefix shared by all", &shared, cluster(128, 64));
    bench.stress_case("1,024 workers", requests, cluster(1024, 64));
    bench.stress_case("holes", requests, Settings { holes: true, ..cluster(16, 64) });
    bench.contended_case(requests);
    bench.decoding_case(requests);
    bench.report.finish();
    Ok(())
}
