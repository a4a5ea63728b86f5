//! The end of a write: one short edit shows what changed in a ledger to queries.

use super::{
    ledger::{Change, Ledger},
    shape::Claim,
    writer::{Member, State, Writer},
};
use crate::{event::Tier, index::Overlap};

/// Lists that a large event has grown past this are not kept.
const SCRATCH_ITEMS: usize = 256;

impl Writer<'_> {
    /// Shows the changes to one ledger to the filter and to queries, and frees what nothing needs any more.
    #[inline]
    pub(super) fn settle(&mut self, member: u32, tier: Tier) {
        self.record(member, tier);
        self.prune();
        self.publish();
    }

    /// Trims the holdings in the touched runs, and plans the worker's new reach in each.
    #[inline]
    pub(super) fn record(&mut self, member: u32, tier: Tier) {
        let State { shapes, members, changes, touched, edits, feed, ledger_bytes, .. } = &mut *self.state;
        if let Some(feed) = feed.as_mut().filter(|_| tier == Tier::Device) {
            let keys = |change: &Change| (&shapes.runs[change.run].chain[change.blocks.clone()], change.held);
            feed.apply(changes.iter().map(keys));
        }
        touched.extend(changes.drain(..).map(|change| change.run));
        touched.dedup();
        if touched.len() > 1 {
            touched.sort_unstable();
            touched.dedup();
        }
        let Member { worker, ledgers, .. } = &mut members[member];
        *ledger_bytes -= ledgers[tier as usize].bytes();
        for &run in touched.iter() {
            let shape = &mut shapes.runs[run];
            let mut own = shape.claims_of(member);
            for at in own.clone().rev() {
                let claim = &mut shape.claims[at];
                if claim.tier == tier {
                    claim.len = ledgers[tier as usize].trim(claim.holding) as u16;
                    if claim.len == 0 {
                        shape.claims.remove(at);
                        own.end -= 1;
                    }
                }
            }
            edits.push(self.tree.plan_reach(run, Overlap::new(*worker, reach(&shape.claims[own], ledgers))));
        }
        ledgers[tier as usize].shrink();
        *ledger_bytes += ledgers[tier as usize].bytes();
    }

    #[inline]
    pub(super) fn prune(&mut self) {
        let State { shapes, touched, edits, .. } = &mut *self.state;
        for at in 0..touched.len() {
            shapes.prune(&self.tree, touched[at], edits, touched);
        }
    }

    /// This is the only part of a write that readers wait for.
    #[inline]
    pub(super) fn apply_edits(&mut self) {
        // In pieces, so that clearing a large worker never holds queries up for long.
        for edits in self.state.edits.chunks_mut(SCRATCH_ITEMS) {
            self.tree.edit(|tree| edits.iter_mut().for_each(|edit| tree.apply(edit)));
        }
        self.state.edits.clear();
    }

    /// Ends a write.
    #[inline]
    pub(super) fn publish(&mut self) {
        self.apply_edits();
        let State { shapes, changes, touched, edits, .. } = &mut *self.state;
        touched.iter().for_each(|&run| shapes.recount(&self.tree, run));
        touched.clear();
        if changes.capacity().max(edits.capacity()) > SCRATCH_ITEMS {
            (*changes, *touched, *edits) = Default::default();
        }
    }
}

/// How many leading blocks of a run one worker's claims cover, with each tier and those above it.
#[inline]
fn reach(claims: &[Claim], ledgers: &[Ledger; 3]) -> [u32; 3] {
    if let [only] = claims {
        let holding = &ledgers[only.tier as usize].holdings()[only.holding];
        let blocks = holding.end_of(true, 0, only.len.into()) as u32;
        return Tier::ALL.map(|tier| if tier >= only.tier { blocks } else { 0 });
    }
    let (mut reach, mut blocks) = ([0; 3], 0);
    for (at, claim) in claims.iter().enumerate() {
        if claims.get(at + 1).is_some_and(|next| next.tier == claim.tier) {
            continue;
        }
        let covered = |word| {
            let bits = |claim: &Claim| ledgers[claim.tier as usize].holdings()[claim.holding].word(word);
            claims[..=at].iter().fold(0, |all, claim| all | bits(claim)).trailing_ones() as usize
        };
        blocks -= blocks % 64;
        loop {
            let more = covered(blocks / 64);
            blocks += more;
            if more < 64 {
                break;
            }
        }
        reach[claim.tier as usize..].fill(blocks as u32);
    }
    reach
}
