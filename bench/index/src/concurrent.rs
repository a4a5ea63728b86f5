//! One thread replays a workload's events as fast as it can, while another queries without a pause.

use std::{
    sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use rustc_hash::FxHashSet;

use crate::{
    replay::{Reader, Writer, nanoseconds_since},
    workload::Workload,
};

/// The reader asks for the requests that the writer is about to serve, this many in turn.
const UPCOMING_REQUESTS: usize = 64;

pub struct Contended {
    pub write_ns_per_block: f64,
    pub query_ns: f64,
}

struct Answer {
    step: usize,
    /// How many events had been written when the query began, and when it had ended.
    written: [usize; 2],
    scores: Vec<u32>,
}

pub fn run(workload: &Workload, mut reader: impl Reader + Send, mut writer: impl Writer) -> Contended {
    let step_of =
        |(number, step): (usize, &crate::workload::Step)| std::iter::repeat_n(number, step.events.len());
    let step_of_event: Vec<usize> = workload.steps.iter().enumerate().flat_map(step_of).collect();
    let (written, both_ready) = (AtomicUsize::new(0), Barrier::new(2));
    let read = || {
        let (mut answers, mut hashes, mut total) = (Vec::new(), Vec::new(), 0.0);
        both_ready.wait();
        loop {
            let before = written.load(Ordering::SeqCst);
            let Some(current) = step_of_event.get(before) else { return (answers, total) };
            let step = (current + answers.len() % UPCOMING_REQUESTS) % workload.steps.len();
            hashes.clone_from(&workload.steps[step].hashes);
            let start = Instant::now();
            reader.query(&hashes);
            total += f64::from(nanoseconds_since(start));
            let (after, mut scores) = (written.load(Ordering::SeqCst), vec![0; workload.settings.workers]);
            reader.scores(&mut scores);
            answers.push(Answer { step, written: [before, after], scores });
        }
    };
    let mut write_total = 0.0;
    let (answers, query_total) = std::thread::scope(|scope| {
        let reading = scope.spawn(read);
        both_ready.wait();
        for event in workload.events() {
            let mut input = writer.prepare(event);
            let start = Instant::now();
            writer.write(&mut input);
            write_total += f64::from(nanoseconds_since(start));
            written.fetch_add(1, Ordering::SeqCst);
        }
        reading.join().expect("the reader")
    });
    check(workload, &answers);
    Contended {
        write_ns_per_block: write_total / workload.written_blocks as f64,
        query_ns: query_total / answers.len() as f64,
    }
}

/// Each score must lie between the least and the most that its worker held while the query ran.
fn check(workload: &Workload, answers: &[Answer]) {
    let mut sets = vec![FxHashSet::<u64>::default(); workload.settings.workers];
    let held = |set: &FxHashSet<u64>, answer: &Answer| {
        workload.steps[answer.step].ids.iter().take_while(|id| set.contains(id)).count() as u32
    };
    let (mut waiting, mut open) = (answers.iter().peekable(), Vec::new());
    for (written, event) in workload.events().enumerate() {
        while let Some(answer) = waiting.next_if(|answer| answer.written[0] == written) {
            open.push((answer, sets.iter().map(|set| [held(set, answer); 2]).collect::<Vec<_>>()));
        }
        let set = &mut sets[event.worker];
        if event.is_store() {
            set.extend(&event.ids);
        } else {
            event.ids.iter().for_each(|id| assert!(set.remove(id)));
        }
        open.retain_mut(|(answer, bounds)| {
            let (now, [least, most]) = (held(set, answer), bounds[event.worker]);
            bounds[event.worker] = [least.min(now), most.max(now)];
            let is_inside = |(score, [least, most]): (&u32, &[u32; 2])| (least..=most).contains(&score);
            let is_right = answer.scores.iter().zip(bounds.iter()).all(is_inside);
            assert!(is_right || answer.written[1] > written, "{:?} is outside {bounds:?}", answer.scores);
            !is_right
        });
    }
    assert!(open.is_empty(), "an answer matches no state");
}
