//! What queries read: runs of block hashes, and how far into each run each worker reaches.
//!
//! A run never splits. A branch is an entry in one map, so a block keeps its place for as long as it exists.

use rustc_hash::{FxHashMapSeed, FxSeededState};
use smallvec::SmallVec;
use wide::u16x8;

use super::slab::{Slab, grown_capacity, is_wasteful, map_bytes, spilled_bytes};
use crate::{event::Worker, index::Overlap, key::routing::HashSource};

/// Longer chains go on in a child run.
pub(super) const RUN_BLOCKS: usize = 4096;

/// The point after the first `offset` blocks of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) run: u32,
    pub(super) offset: u32,
}

impl Place {
    /// The start of every prompt. Run 0 is empty.
    pub(super) const ROOT: Self = Self { run: 0, offset: 0 };

    pub(super) fn after(self, blocks: usize) -> Self {
        Self { offset: self.offset + blocks as u32, ..self }
    }

    fn key(self, next_hash: u64) -> (u64, u64) {
        (u64::from(self.run) << 32 | u64::from(self.offset), next_hash)
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Run {
    hashes: Vec<u64>,
    /// The workers that hold the first block, in order, and their unbroken lengths within this run.
    holders: SmallVec<[Overlap; 1]>,
}

/// A change to one run. Readers wait while it is applied, so searching and allocating are done when it is
/// planned, and the memory that it frees is left in it to be dropped afterwards.
pub(super) enum Edit {
    /// With the worker's row, or where that belongs.
    Reach(u32, Result<usize, usize>, Overlap),
    Branch(u32, (u64, u64), Vec<u64>),
    Append(u32, SmallVec<[u64; 2]>),
    Truncate(u32, usize),
    Replace(u32, Vec<u64>),
    Unlink(u32, (u64, u64), Vec<u64>),
}

pub(in crate::index) struct Tree {
    runs: Slab<Run>,
    children: FxHashMapSeed<(u64, u64), u32>,
}

impl Tree {
    pub(super) fn new(seed: u64) -> Self {
        let mut runs = Slab::default();
        runs.insert(Run::default());
        Self { runs, children: FxHashMapSeed::with_hasher(FxSeededState::with_seed(seed as usize)) }
    }

    /// Empty for the root and for a run that is gone.
    pub(super) fn hashes(&self, run: u32) -> &[u64] {
        &self.runs[run].hashes
    }

    #[inline]
    pub(super) fn child(&self, place: Place, next_hash: u64) -> Option<u32> {
        self.children.get(&place.key(next_hash)).copied()
    }

    /// `run` is the number that it will get.
    pub(super) fn plan_branch(parent: Place, run: u32, hashes: &[u64]) -> Edit {
        Edit::Branch(run, parent.key(hashes[0]), hashes.to_vec())
    }

    #[inline]
    pub(super) fn plan_append(&self, run: u32, more: &[u64]) -> Edit {
        let hashes = &self.runs[run].hashes;
        if hashes.len() + more.len() <= hashes.capacity() {
            return Edit::Append(run, SmallVec::from_slice(more));
        }
        let mut longer = Vec::with_capacity(grown_capacity(hashes.len(), hashes.len() + more.len()));
        longer.extend_from_slice(hashes);
        longer.extend_from_slice(more);
        Edit::Replace(run, longer)
    }

    #[inline]
    pub(super) fn plan_shorten(&self, run: u32, len: usize) -> Edit {
        let hashes = &self.runs[run].hashes;
        if is_wasteful(hashes.capacity(), len) {
            Edit::Replace(run, hashes[..len].to_vec())
        } else {
            Edit::Truncate(run, len)
        }
    }

    pub(super) fn plan_unlink(&self, parent: Place, run: u32) -> Edit {
        let first_hash = self.hashes(run)[0];
        // The lookup also brings the entry into the cache.
        assert_eq!(self.child(parent, first_hash), Some(run));
        Edit::Unlink(run, parent.key(first_hash), Vec::new())
    }

    #[inline]
    pub(super) fn plan_reach(&self, run: u32, reach: Overlap) -> Edit {
        // A run that is only planned has no holders yet.
        let holders = self.runs.get(run).map_or(&[][..], |run| &run.holders);
        Edit::Reach(run, holders.binary_search_by_key(&reach.worker(), Overlap::worker), reach)
    }

    #[inline]
    pub(super) fn apply(&mut self, edit: &mut Edit) {
        match *edit {
            Edit::Reach(run, row, reach) => match (row, reach.blocks[2] > 0) {
                (Ok(at), true) => self.runs[run].holders[at] = reach,
                (Ok(at), false) => drop(self.runs[run].holders.remove(at)),
                (Err(at), true) => self.runs[run].holders.insert(at, reach),
                (Err(_), false) => {}
            },
            Edit::Branch(run, key, ref mut hashes) => {
                assert_eq!(run, self.runs.insert(Run { hashes: std::mem::take(hashes), ..Run::default() }));
                self.children.insert(key, run);
            }
            Edit::Append(run, ref more) => self.runs[run].hashes.extend_from_slice(more),
            Edit::Truncate(run, len) => self.runs[run].hashes.truncate(len),
            Edit::Replace(run, ref mut hashes) => std::mem::swap(&mut self.runs[run].hashes, hashes),
            Edit::Unlink(run, key, ref mut hashes) => {
                *hashes = self.runs.remove(run).hashes;
                self.children.remove(&key);
                if self.children.capacity() > 8 * self.children.len() + 64 {
                    self.children.shrink_to(2 * self.children.len());
                }
            }
        }
    }

    pub(super) fn run_bytes(&self, run: u32) -> usize {
        self.runs
            .get(run)
            .map_or(0, |run| run.hashes.capacity() * size_of::<u64>() + spilled_bytes(&run.holders))
    }

    /// All but what `run_bytes` counts.
    pub(super) fn table_bytes(&self) -> usize {
        self.runs.bytes() + map_bytes(&self.children)
    }

    /// What one more run could add to `table_bytes`.
    pub(super) fn growth_bytes(&self) -> usize {
        let full = self.children.len() == self.children.capacity();
        self.runs.growth_bytes() + if full { 2 * map_bytes(&self.children) } else { 0 }
    }

    /// Writes a row for each worker that holds the prompt's first block, in worker order. Returns how many
    /// there are; if `rows` is too short for them, nothing is written.
    #[inline]
    pub(in crate::index) fn query(&self, prompt: &mut impl HashSource, rows: &mut [Overlap]) -> usize {
        let Some(mut run) = prompt.at(0).first().and_then(|&hash| self.child(Place::ROOT, hash)) else {
            return 0;
        };
        let first = &self.runs[run];
        let Some(rows) = rows.get_mut(..first.holders.len()).filter(|rows| !rows.is_empty()) else {
            return first.holders.len();
        };
        let mut matched = match_run(&first.hashes, prompt, 0);
        copy_rows(rows, &first.holders, matched as u16);
        let mut depth = matched;
        while let Some(&hash) = prompt.at(depth as usize).first()
            && let Some(child) = self.child(Place { run, offset: matched }, hash)
        {
            let next = &self.runs[child];
            (run, matched) = (child, match_run(&next.hashes, prompt, depth as usize));
            if !extend_rows(rows, &next.holders, depth, matched) {
                break;
            }
            depth += matched;
        }
        rows.len()
    }
}

#[inline]
fn match_run(hashes: &[u64], prompt: &mut impl HashSource, depth: usize) -> u32 {
    let mut matched = 0;
    while matched < hashes.len() {
        let window = prompt.at(depth + matched);
        let equal = common_prefix(&hashes[matched..], window);
        matched += equal;
        if equal < window.len() || window.is_empty() {
            break;
        }
    }
    matched as u32
}

/// Copies holders, with each count cut to `matched`. A shared system prompt makes every worker a holder.
#[inline]
fn copy_rows(rows: &mut [Overlap], holders: &[Overlap], matched: u16) {
    // Counts within a run fit 16 bits, so this is a minimum of 16-bit lanes. Two rows fill three vectors.
    let limit = Overlap { worker_id: u64::MAX, rank: u32::MAX, blocks: [matched.into(); 3] };
    let limits: [u16x8; 3] = bytemuck::cast([limit; 2]);
    let cut = |pair: [Overlap; 2]| -> [Overlap; 2] {
        let lanes: [u16x8; 3] = bytemuck::cast(pair);
        bytemuck::cast([0, 1, 2].map(|at| lanes[at] - lanes[at].saturating_sub(limits[at])))
    };
    let ((to_pairs, to_last), (pairs, last)) = (rows.as_chunks_mut(), holders.as_chunks());
    to_pairs.iter_mut().zip(pairs).for_each(|(to, &pair)| *to = cut(pair));
    to_last.iter_mut().zip(last).for_each(|(to, &row)| *to = cut([row; 2])[0]);
}

/// Carries on the rows that reach `depth` through a run. Returns whether any gets to the end of its match.
#[inline]
fn extend_rows(mut rows: &mut [Overlap], holders: &[Overlap], depth: u32, matched: u32) -> bool {
    let mut any_goes_on = false;
    for holder in holders {
        let worker: Worker = holder.worker();
        // Where many workers share a run, the next row is the right one.
        if rows.first().is_some_and(|row| row.worker() != worker) {
            let skipped = rows.partition_point(|row| row.worker() < worker);
            rows = &mut rows[skipped..];
        }
        if let Some(row) = rows.first_mut().filter(|row| row.worker() == worker) {
            for (blocks, reach) in row.blocks.iter_mut().zip(holder.blocks) {
                *blocks += if *blocks == depth { reach.min(matched) } else { 0 };
            }
            any_goes_on |= row.blocks[2] == depth + matched;
            rows = &mut rows[1..];
        }
    }
    any_goes_on
}

#[inline]
pub(super) fn common_prefix(left: &[u64], right: &[u64]) -> usize {
    // Without a branch inside, the compiler compares a chunk with vector instructions.
    let differ = |(left, right): (&[u64; 8], &[u64; 8])| {
        left.iter().zip(right).fold(0, |bits, (left, right)| bits | (left ^ right)) != 0
    };
    let mut chunks = left.as_chunks().0.iter().zip(right.as_chunks().0);
    let whole = chunks.len();
    let equal = 8 * chunks.position(differ).unwrap_or(whole);
    equal + left[equal..].iter().zip(&right[equal..]).take_while(|(left, right)| left == right).count()
}
