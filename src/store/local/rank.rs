//! The policy's view of the table's entries.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    cell::Sound,
    entry::{Entry, Phase},
    names::Found,
    writer::Writer,
};
use crate::policy::Usage;

/// How many queued ranks each eviction checks while some may be too high.
const CHECKS_PER_EVICTION: usize = 4;

impl Writer<'_> {
    /// Corrects a last use that lies in the future.
    fn usage(&mut self, entry: &Entry, priority: i8) -> Usage {
        let mut usage = entry.usage(priority);
        if usage.last_use > self.ledger.clock {
            usage.last_use = self.ledger.clock;
            entry.last_use.store(usage.last_use, Relaxed);
        }
        usage
    }

    pub fn rank(&mut self, entry: &Entry, priority: i8) -> u64 {
        self.ranker.rank(self.usage(entry, priority))
    }

    pub fn enqueue_found(&mut self, found: &Found) -> Sound<()> {
        let rank = self.rank(self.table.entry(found.id)?, found.record.priority());
        self.enqueue(found.id, rank)
    }

    /// Tells the policy of an entry that is about to go for want of room.
    pub fn note_eviction(&mut self, found: &Found) -> Sound<()> {
        let usage = self.usage(self.table.entry(found.id)?, found.record.priority());
        let (hash, objects) = (self.table.hash(found.record.name()), self.ledger.objects as usize);
        let ranks_fell = self.ranker.evict(hash, usage, self.ledger.clock, objects);
        // Adding a whole round leaves the check at the position that it had reached.
        if ranks_fell && self.ledger.unchecked < self.ledger.queued {
            self.ledger.unchecked += self.ledger.queued;
        }
        Ok(())
    }

    /// A queued rank that is too high would never come to the top to be corrected. Checking a few at a
    /// time keeps the lock short.
    pub fn lower_stale_ranks(&mut self) -> Sound<()> {
        for _ in 0..CHECKS_PER_EVICTION {
            let Some(position) = self.ledger.unchecked.checked_sub(1) else { break };
            let Some(position) = position.checked_rem(self.ledger.queued) else { break };
            let (queued_rank, id) = self.node(position as usize)?;
            let entry = self.table.entry(id)?;
            let rank = self.rank(entry, Usage::priority_of(queued_rank));
            if rank < queued_rank && entry.state().is(Phase::Live) {
                // Another node may take this position, so it is checked again.
                self.settle(position as usize, (rank, id))?;
            } else {
                self.ledger.unchecked -= 1;
            }
        }
        Ok(())
    }
}
