//! Times each query and each event of a workload alone, and checks every answer.

use std::time::Instant;

use crate::common::heap_bytes;
use crate::workload::{Event, Step, Workload};

/// The reading side of an index. It keeps its last answer in the form that the index gave it.
pub trait Reader {
    fn query(&mut self, hashes: &[u64]);

    fn query_tokens(&mut self, _tokens: &[u32]) {
        unreachable!("this index is not measured with tokens");
    }

    /// Sets the scores that the last answer has, by worker or by lane.
    fn scores(&mut self, scores: &mut [u32]);
}

pub trait Writer {
    /// The event in the index's own form, which is made outside the timer.
    type Input;
    fn prepare(&self, event: &Event) -> Self::Input;
    fn write(&mut self, input: &mut Self::Input);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Queries {
    Hashes,
    Tokens,
    /// The answers are a filter's: by lane, and now and then too long.
    Lanes,
}

/// Nanoseconds.
#[derive(Default)]
pub struct Times {
    pub queries: Vec<u32>,
    pub writes: Vec<u32>,
    pub heap_bytes: usize,
}

impl Times {
    /// Keeps each operation's shorter time, which leaves out preemption.
    pub fn keep_best(self, other: Self) -> Self {
        let best = |ours: Vec<u32>, others| {
            ours.into_iter().zip(others).map(|(a, b): (u32, u32)| a.min(b)).collect()
        };
        Self { queries: best(self.queries, other.queries), writes: best(self.writes, other.writes), ..self }
    }
}

pub fn nanoseconds_since(start: Instant) -> u32 {
    start.elapsed().as_nanos() as u32
}

/// What malloc has handed out, to Rust here and to kvloft alike.
/// A replay that stops at each event, since one peer can only be driven from a callback.
pub struct Replay<'a> {
    workload: &'a Workload,
    steps: std::slice::Iter<'a, Step>,
    events: std::slice::Iter<'a, Event>,
    queries: Queries,
    pub times: Times,
    too_long: usize,
    heap_before: usize,
    hashes: Vec<u64>,
    tokens: Vec<u32>,
    scores: Vec<u32>,
}

impl<'a> Replay<'a> {
    /// Must come before the index is made, which is then all that the heap grows by.
    pub fn new(workload: &'a Workload, queries: Queries) -> Self {
        let longest = workload.steps.iter().map(|step| step.request.hash_ids.len()).max().unwrap_or(0);
        let mut replay = Self {
            workload,
            steps: workload.steps.iter(),
            events: [].iter(),
            queries,
            times: Times::default(),
            too_long: 0,
            heap_before: 0,
            hashes: Vec::with_capacity(longest * crate::trace::CHUNK_TOKENS),
            tokens: Vec::with_capacity(longest * crate::trace::CHUNK_TOKENS),
            scores: vec![0; workload.settings.workers],
        };
        replay.times.queries.reserve(workload.steps.len());
        replay.times.writes.reserve(workload.events().count());
        replay.heap_before = heap_bytes();
        replay
    }

    /// Runs the queries up to the next event.
    pub fn next_event(&mut self, reader: &mut impl Reader) -> Option<&'a Event> {
        loop {
            if let Some(event) = self.events.next() {
                return Some(event);
            }
            let Some(step) = self.steps.next() else {
                self.times.heap_bytes = heap_bytes().saturating_sub(self.heap_before);
                assert!(
                    self.too_long <= 16 + self.workload.steps.len() / 50,
                    "{} answers are too long",
                    self.too_long
                );
                return None;
            };
            self.query(step, reader);
            self.events = step.events.iter();
        }
    }

    /// The prompt is copied first: a router has just had it in its hands.
    fn query(&mut self, step: &Step, reader: &mut impl Reader) {
        let start;
        if self.queries == Queries::Tokens {
            step.request.write_tokens(&mut self.tokens);
            start = Instant::now();
            reader.query_tokens(&self.tokens);
        } else {
            self.hashes.clone_from(&step.hashes);
            start = Instant::now();
            reader.query(&self.hashes);
        }
        self.times.queries.push(nanoseconds_since(start));
        self.scores.fill(0);
        reader.scores(&mut self.scores);
        if self.queries != Queries::Lanes {
            return assert_eq!(self.scores, step.expected, "query {}", self.times.queries.len());
        }
        for (&score, workers) in
            self.scores.iter().zip(step.expected.chunks(self.workload.workers_per_lane()))
        {
            let held = workers.iter().copied().max().unwrap_or(0);
            assert!(score >= held, "a false negative in query {}", self.times.queries.len());
            self.too_long += usize::from(score > held);
        }
    }

    pub fn run(mut self, reader: &mut impl Reader, writer: &mut impl Writer) -> Times {
        while let Some(event) = self.next_event(reader) {
            let mut input = writer.prepare(event);
            let start = Instant::now();
            writer.write(&mut input);
            self.times.writes.push(nanoseconds_since(start));
        }
        self.times
    }
}
