//! An object's bytes as runs at scattered addresses, in memory or in a file.

use std::ops::Range;

use smallvec::SmallVec;

#[derive(Clone, Copy, Debug)]
struct Run {
    /// Where the run ends within the object.
    end: u64,
    /// The address just past the run.
    end_address: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Runs(SmallVec<[Run; 1]>);

impl Runs {
    pub fn len(&self) -> u64 {
        self.0.last().map_or(0, |run| run.end)
    }

    /// Appends a run, merged with the last if they touch. The total must fit in a `u64`.
    pub fn push(&mut self, addresses: Range<u64>) {
        let run = Run { end: self.len() + (addresses.end - addresses.start), end_address: addresses.end };
        match self.0.last_mut() {
            _ if addresses.is_empty() => {}
            Some(last) if last.end_address == addresses.start => *last = run,
            _ => self.0.push(run),
        }
    }

    /// How many runs end within a range of the object.
    pub fn ends_within(&self, range: Range<u64>) -> u64 {
        let before = |at| self.0.partition_point(|run| run.end <= at);
        (before(range.end) - before(range.start)) as u64
    }

    /// Cuts a range of the object at the runs' ends, and gives each piece with its first address.
    pub fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, u64)> {
        let mut start = range.start;
        self.0[self.0.partition_point(|run| run.end <= start)..].iter().map_while(move |run| {
            let piece = start..run.end.min(range.end);
            start = piece.end;
            (!piece.is_empty()).then(|| (piece.clone(), run.end_address - (run.end - piece.start)))
        })
    }
}
