//! Inserts and removals. Each changes a worker's ledger beside the readers, and then settles.

use std::{collections::BTreeSet, ops::RangeBounds};

use rustc_hash::FxHashMap;

use super::{
    ledger::{Change, Ledger, MAX_HOLDINGS},
    shape::{Claim, Shapes},
    slab::{Slab, map_bytes},
    tree::{Edit, Place, RUN_BLOCKS, Tree},
};
use crate::{
    Result,
    error::ensure,
    event::{Fault, Rejection, Tier, Worker, check_stored_blocks},
    index::{Counters, MAX_WORKERS, Options, Stats, filter::Feed, lock::Editor, stream::Stream},
    key::routing::{BlockHasher, Prompt, SeedTerm, Tokens},
};

const MAX_IDS_FOR_A_BLOCK: usize = 1024;
/// A hash, a chain hash and an id, with their slack.
const MOST_BYTES_PER_BLOCK: usize = 28;
/// An insert at the end of a run may have to cover the run from its start.
const MOST_BYTES_PER_INSERT: usize = RUN_BLOCKS * 12;

#[derive(Default)]
pub(super) struct Member {
    pub(super) worker: Worker,
    pub(super) ledgers: [Ledger; 3],
    pub(super) stream: Stream,
}

/// The writers' part of an index.
pub(in crate::index) struct State {
    pub(super) shapes: Shapes,
    pub(super) members: Slab<Member>,
    pub(super) numbers: FxHashMap<Worker, u32>,
    /// The same workers in order, which is that of a run's holders.
    pub(in crate::index) workers: BTreeSet<Worker>,
    pub(super) changes: Vec<Change>,
    /// The runs that the next settling must look at.
    pub(super) touched: Vec<u32>,
    pub(super) edits: Vec<Edit>,
    pub(super) feed: Option<Feed>,
    pub(super) ledger_bytes: usize,
    max_bytes: usize,
    pub(super) block_tokens: usize,
    pub(super) count_copies: bool,
    seed: u64,
    pub(in crate::index) counters: Counters,
}

impl State {
    pub(in crate::index) fn new(options: Options, seed: u64) -> (Self, Tree) {
        let state = Self {
            shapes: Shapes::new(options.filter.is_some()),
            members: Slab::default(),
            numbers: FxHashMap::default(),
            workers: BTreeSet::new(),
            changes: Vec::new(),
            touched: Vec::new(),
            edits: Vec::new(),
            feed: options.filter.map(Feed::new),
            ledger_bytes: 0,
            max_bytes: options.max_bytes,
            block_tokens: options.block_tokens,
            count_copies: options.count_copies,
            seed,
            counters: Counters::default(),
        };
        (state, Tree::new(seed))
    }
}

pub(in crate::index) struct Writer<'a> {
    pub(in crate::index) state: &'a mut State,
    pub(in crate::index) tree: Editor<'a, Tree>,
}

impl Writer<'_> {
    /// The worker's number, which it gets if it is new.
    #[inline]
    pub(in crate::index) fn join(&mut self, worker: Worker) -> Result<u32> {
        if let Some(&member) = self.state.numbers.get(&worker) {
            return Ok(member);
        }
        ensure!(self.state.numbers.len() < MAX_WORKERS, Limit, "the index has {MAX_WORKERS} workers already");
        self.check_room(self.state.members.growth_bytes() + map_bytes(&self.state.numbers))?;
        let ledgers = Tier::ALL.map(|_| Ledger::new(self.state.seed));
        let member = self.state.members.insert(Member { worker, ledgers, stream: Stream::default() });
        self.state.numbers.insert(worker, member);
        self.state.workers.insert(worker);
        Ok(member)
    }

    #[inline]
    pub(in crate::index) fn member(&self, worker: Worker) -> Option<u32> {
        self.state.numbers.get(&worker).copied()
    }

    pub(in crate::index) fn stream(&mut self, member: u32) -> &mut Stream {
        &mut self.state.members[member].stream
    }

    fn bytes(&self) -> usize {
        let state = &*self.state;
        let workers = map_bytes(&state.numbers) + state.workers.len() * 2 * size_of::<Worker>();
        let members = state.members.bytes() + workers + state.ledger_bytes;
        members + state.shapes.bytes(&self.tree) + state.feed.as_ref().map_or(0, Feed::bytes)
    }

    #[inline]
    pub(super) fn check_room(&self, more: usize) -> Result<()> {
        let (bytes, max_bytes) = (self.bytes(), self.state.max_bytes);
        ensure!(
            bytes + more <= max_bytes,
            NoSpace,
            "the index uses {bytes} bytes and may need {more} more, but max_bytes is {max_bytes}"
        );
        Ok(())
    }

    #[inline]
    fn check_room_for(&self, member: u32, tier: Tier, blocks: usize) -> Result<()> {
        let state = &*self.state;
        let tables = state.members[member].ledgers[tier as usize].growth_bytes(blocks, state.count_copies)
            + state.shapes.runs.growth_bytes()
            + self.tree.growth_bytes();
        self.check_room(tables + blocks * MOST_BYTES_PER_BLOCK + MOST_BYTES_PER_INSERT)
    }

    /// Runs `change` on a ledger and keeps count of its memory.
    #[inline]
    pub(super) fn with_ledger<T>(
        &mut self,
        member: u32,
        tier: Tier,
        change: impl FnOnce(&mut Ledger, &mut Vec<Change>) -> T,
    ) -> T {
        let state = &mut *self.state;
        let ledger = &mut state.members[member].ledgers[tier as usize];
        state.ledger_bytes -= ledger.bytes();
        let result = change(ledger, &mut state.changes);
        state.ledger_bytes += ledger.bytes();
        result
    }

    #[inline]
    pub(in crate::index) fn insert(
        &mut self,
        member: u32,
        tier: Tier,
        parent: Option<u64>,
        ids: &[u64],
        blocks: Prompt<'_>,
    ) -> std::result::Result<(), Rejection> {
        check_stored_blocks(ids.len())?;
        self.state.members[member].ledgers[tier as usize].prefetch(ids);
        let place = self.place_after(member, tier, parent, ids)?;
        let mut salt = self.state.shapes.runs[place.run].salt;
        let computed;
        let hashes = match blocks {
            Prompt::Hashes(hashes) => hashes,
            Prompt::Tokens(tokens) => {
                computed = self.hash(Tokens { salt: tokens.salt.or(salt), ..tokens }, ids.len())?;
                salt = if parent.is_none() { tokens.salt } else { salt };
                &computed
            }
        };
        if hashes.len() != ids.len() {
            let (hashes, ids) = (hashes.len(), ids.len());
            return Err(Fault::Misfit.because(format_args!("{hashes} hashes do not fit {ids} ids")));
        }
        self.check_room_for(member, tier, ids.len())?;
        self.with_ledger(member, tier, |ledger, _| ledger.reserve(ids.len()));
        let placed = self.place_blocks(member, tier, (place, salt), ids, hashes);
        let leaves_unneeded_blocks = placed.is_err() || self.state.changes.iter().any(|change| !change.held);
        self.record(member, tier);
        if leaves_unneeded_blocks {
            // Pruning reads the tree, which must have the new blocks by then.
            self.apply_edits();
            self.prune();
        }
        self.publish();
        Ok(placed?)
    }

    #[inline]
    fn place_after(
        &self,
        member: u32,
        tier: Tier,
        parent: Option<u64>,
        ids: &[u64],
    ) -> std::result::Result<Place, Rejection> {
        let later = ids.get(1..).unwrap_or_default();
        // No early exit, so that the compiler can use vector instructions.
        let follows_itself = ids.iter().zip(later).fold(false, |found, (id, next)| found | (id == next));
        if follows_itself || parent.is_some_and(|parent| ids.contains(&parent)) {
            return Err(Fault::OwnParent.because("a block is its own parent"));
        }
        let Some(parent) = parent else { return Ok(Place::ROOT) };
        // An engine that offloads a block may keep its parent on another tier.
        let ledgers = &self.state.members[member].ledgers;
        let place = ledgers[tier as usize].place_after(parent);
        place
            .or_else(|| ledgers.iter().find_map(|ledger| ledger.place_after(parent)))
            .ok_or_else(|| Fault::UnknownParent.because(format_args!("the parent {parent:#x} is unknown")))
    }

    fn hash(&self, tokens: Tokens<'_>, blocks: usize) -> std::result::Result<Vec<u64>, Rejection> {
        let (count, block_tokens) = (tokens.tokens.len(), self.state.block_tokens);
        if count != blocks * block_tokens + usize::from(tokens.eagle && blocks > 0) {
            let cause = format_args!("{count} tokens do not fit {blocks} ids of {block_tokens} tokens each");
            return Err(Fault::Misfit.because(cause));
        }
        let mut hashes = vec![0; blocks];
        BlockHasher::new(tokens, block_tokens)?.fill(0, &mut hashes);
        Ok(hashes)
    }

    #[inline]
    fn place_blocks(
        &mut self,
        member: u32,
        tier: Tier,
        (mut place, salt): (Place, SeedTerm),
        mut ids: &[u64],
        mut hashes: &[u64],
    ) -> Result<()> {
        while !ids.is_empty() {
            let (start, count) =
                self.state.shapes.follow(&self.tree, (place, salt), hashes, &mut self.state.edits);
            // A run that was made from ready hashes learns its salt here.
            let known = &mut self.state.shapes.runs[start.run].salt;
            *known = known.or(salt);
            self.claim(member, tier, start, (ids, count))?;
            (place, ids, hashes) = (start.after(count), &ids[count..], &hashes[count..]);
        }
        Ok(())
    }

    /// Gives the first `count` of `ids` to the blocks of one run, from `place` on.
    #[inline]
    pub(super) fn claim(
        &mut self,
        member: u32,
        tier: Tier,
        place: Place,
        (ids, count): (&[u64], usize),
    ) -> Result<()> {
        self.state.touched.push(place.run);
        let (count_copies, mut done, mut layer) = (self.state.count_copies, 0, 0);
        while done < count {
            let holding = self.holding(member, tier, place.run, layer)?;
            let (start, rest) = ((holding, place.offset as usize + done), (&ids[done..], count - done));
            let placed = self.with_ledger(member, tier, |ledger, changes| {
                ledger.claim(start, rest, count_copies, changes)
            });
            // A block that has another id in this holding goes to the next one.
            layer = if placed > 0 && layer > 0 { 0 } else { layer + 1 };
            done += placed;
        }
        Ok(())
    }

    /// The worker's holding number `layer` in a run, which is opened if there are only `layer`.
    #[inline]
    fn holding(&mut self, member: u32, tier: Tier, run: u32, layer: usize) -> Result<u32> {
        let claims = &self.state.shapes.runs[run].claims;
        let at = claims.partition_point(|claim| (claim.member, claim.tier) < (member, tier)) + layer;
        if let Some(claim) = claims.get(at).filter(|claim| (claim.member, claim.tier) == (member, tier)) {
            return Ok(claim.holding);
        }
        ensure!(layer < MAX_IDS_FOR_A_BLOCK, Limit, "one block has {MAX_IDS_FOR_A_BLOCK} ids already");
        let branches = self.state.members[member].ledgers[tier as usize].holdings().len();
        ensure!(
            branches < MAX_HOLDINGS,
            Limit,
            "the worker holds {MAX_HOLDINGS} branches on this tier already"
        );
        let holding = self.with_ledger(member, tier, |ledger, _| ledger.open_holding(run));
        self.state.shapes.runs[run].claims.insert(at, Claim { member, tier, len: 0, holding });
        Ok(holding)
    }

    #[inline]
    pub(in crate::index) fn remove(&mut self, member: u32, tier: Tier, ids: &[u64]) {
        let unknown = self.with_ledger(member, tier, |ledger, changes| ledger.release(ids, changes));
        self.state.counters.unknown_removals += unknown as u64;
        self.settle(member, tier);
    }

    pub(in crate::index) fn clear(&mut self, member: u32, tiers: &[Tier]) {
        for &tier in tiers {
            self.with_ledger(member, tier, Ledger::release_all);
            self.settle(member, tier);
        }
    }

    pub(in crate::index) fn leave(&mut self, worker: Worker) {
        if let Some(member) = self.state.numbers.remove(&worker) {
            self.state.workers.remove(&worker);
            self.clear(member, &Tier::ALL);
            let gone = self.state.members.remove(member);
            self.state.ledger_bytes -= gone.ledgers.iter().map(Ledger::bytes).sum::<usize>();
        }
    }

    /// The last goes first, so that no list of holders has to close a gap.
    pub(in crate::index) fn leave_all(&mut self, workers: impl RangeBounds<Worker> + Clone) {
        while let Some(&worker) = self.state.workers.range(workers.clone()).next_back() {
            self.leave(worker);
        }
    }

    /// For one worker, or for all.
    pub(in crate::index) fn stats(&self, only: Option<Worker>) -> Stats {
        let state = &*self.state;
        let mut stats = Stats {
            bytes: self.bytes(),
            filter_omitted_blocks: state.feed.as_ref().map_or(0, Feed::omitted),
            counters: state.counters,
            ..Stats::default()
        };
        let mut add = |&number: &u32| {
            let member = &state.members[number];
            stats.workers += 1;
            stats.blocks.iter_mut().zip(&member.ledgers).for_each(|(sum, ledger)| *sum += ledger.blocks());
            stats.next_sequence = only.map_or(0, |_| member.stream.next_sequence);
        };
        match only {
            Some(worker) => state.numbers.get(&worker).into_iter().for_each(&mut add),
            None => state.numbers.values().for_each(&mut add),
        }
        stats
    }
}
