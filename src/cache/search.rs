//! Matching a sequence: against the resident pages, and on from there through every tier of the store.

use std::{ops::Range, sync::Arc};

use super::{
    Accept, Address, Cache, Lease, Match, Query, Sequence, Stop,
    query::Wanted,
    resident::{Leased, Lengths},
    survey::{Found, StoredPart, Survey, stop_at},
};
use crate::{
    Result,
    error::ensure,
    key::{Digest, Origin, Provenance, SpaceKind},
    op::Control,
    store::{MAX_TIERS, Outcome},
};

impl Cache {
    /// The blocks that a query leaves to be found. The engine needs one token to compute, because stored
    /// state holds no logits.
    pub(crate) fn check_query(&self, sequence: &Sequence, query: Query) -> Result<Range<usize>> {
        self.check_sequence(sequence)?;
        self.check_address(Address { shard: query.shard, space: 0 })?;
        ensure!(
            query.accept != Accept::Exact { step_tokens: 0 },
            Invalid,
            "an exact match needs step_tokens"
        );
        let usable = sequence.n_tokens().saturating_sub(1).min(query.max_tokens.unwrap_or(usize::MAX));
        let (most, known) = (usable / self.block_tokens(), query.known_tokens);
        if known == 0 {
            return Ok(0..most);
        }
        ensure!(self.resident.is_none(), Invalid, "known_tokens is for a cache without resident pages");
        Ok((known / self.block_tokens()).min(most)..most)
    }

    /// What a caller has that knows some blocks, and has no resident cache to say so.
    fn known(&self, blocks: usize) -> Lengths {
        let is_all_paged = self.model.stateful().all(|(_, space)| space.kind == SpaceKind::Paged);
        Lengths { resumable: if is_all_paged { blocks } else { 0 }, paged: blocks, is_next_tainted: false }
    }

    #[inline(always)]
    fn in_tokens(&self, own: Lengths, stored: Option<Found>, most: usize) -> Match {
        let stop = if own.resumable < own.paged && self.model.is_hybrid() {
            Stop::NoCheckpoint
        } else {
            Stop::Missing
        };
        let found = stored.unwrap_or(Found { by_tier: [own.resumable; MAX_TIERS], paged: own.paged, stop });
        let (blocks, size) = (found.blocks(), self.block_tokens());
        let has_paged = self.resident.is_none() || self.model.spine.is_some();
        Match {
            n_tokens: blocks * size,
            stop: match found.stop {
                _ if blocks == most => Stop::Complete,
                Stop::Missing if own.is_next_tainted && blocks == own.paged => Stop::Tainted,
                stop => stop,
            },
            resident_tokens: if has_paged { own.paged.min(blocks) } else { own.resumable } * size,
            paged_tokens: found.paged * size,
            tier_tokens: found.by_tier.map(|blocks| blocks * size),
        }
    }

    #[inline(always)]
    fn survey<'a>(
        &'a self,
        (sequence, wanted, control): (&'a Sequence, &'a Wanted, &'a Control),
        own: Lengths,
        most: usize,
    ) -> Option<Survey<'a>> {
        let store = self.store.as_ref().filter(|_| own.resumable < most)?;
        Some(Survey::new((self, store, control), &sequence.content, wanted, own, most))
    }

    /// Advice only: it pins nothing, refreshes nothing and reads no payload.
    pub fn find(&self, sequence: &Sequence, query: Query, control: &Control) -> Result<Match> {
        let range = self.check_query(sequence, query)?;
        self.survey_match(sequence, self.clean_if_as_long(sequence, query, &range, control)?, range, control)
    }

    /// Each tier prefers its own clean state. This prefers the store's to tainted pages that go no further.
    #[inline]
    fn clean_if_as_long(
        &self,
        sequence: &Sequence,
        query: Query,
        range: &Range<usize>,
        control: &Control,
    ) -> Result<Query> {
        let Some(resident) =
            self.resident.as_ref().filter(|_| query.accept == Accept::BestEffort && self.store.is_some())
        else {
            return Ok(query);
        };
        let clean = Query { accept: Accept::Clean, ..query };
        let own = |query| {
            resident
                .find(&sequence.content, range.end, &Wanted::new(sequence, query))
                .map(|own| (own.resumable, own.paged))
        };
        let length =
            |query| self.survey_match(sequence, query, range.clone(), control).map(|found| found.n_tokens);
        Ok(if own(clean)? != own(query)? && length(clean)? >= length(query)? { clean } else { query })
    }

    fn survey_match(
        &self,
        sequence: &Sequence,
        query: Query,
        range: Range<usize>,
        control: &Control,
    ) -> Result<Match> {
        let wanted = Wanted::new(sequence, query);
        if !self.model.is_cacheable() {
            return Ok(Match::of(0, Stop::NotCacheable));
        }
        let own = match &self.resident {
            Some(resident) => resident.find(&sequence.content, range.end, &wanted)?,
            None => self.known(range.start),
        };
        let stored =
            self.survey((sequence, &wanted, control), own, range.end).map(|mut survey| survey.longest());
        Ok(self.in_tokens(own, stored.transpose()?, range.end))
    }

    /// Matches, and pins what it found in every space: the resident pages, and one shard of the others, which
    /// it pulls from a server if it must. If it fails, nothing is pinned.
    pub fn acquire(&self, sequence: &Sequence, query: Query, control: &Control) -> Result<(Match, Lease)> {
        let range = self.check_query(sequence, query)?;
        let mut result = self.pin_match(sequence, query, range.clone(), control);
        self.tell_of_acquire(sequence, (query, range), &mut result, control);
        result
    }

    #[inline]
    fn pin_match(
        &self,
        sequence: &Sequence,
        query: Query,
        range: Range<usize>,
        control: &Control,
    ) -> Result<(Match, Lease)> {
        let query = self.clean_if_as_long(sequence, query, &range, control)?;
        let (wanted, mut lease) = (Wanted::new(sequence, query), Lease::new(sequence));
        if !self.model.is_cacheable() {
            return Ok((Match::of(0, Stop::NotCacheable), lease));
        }
        let (resident, has_store) = (self.resident.as_ref(), self.store.is_some());
        // The usual call of a paged engine, which has no parts to charge and no provenance to merge.
        if let Some(resident) = resident.filter(|_| !has_store && wanted.exact.is_none()) {
            let Leased { lengths, hold, mut provenance, .. } =
                resident.lease(&sequence.content, (range.end, &wanted), &self.budget, false)?;
            let found = self.in_tokens(lengths, None, range.end);
            provenance.seed(found.n_tokens);
            sequence.note_acquire(&found, &provenance);
            lease.fill(found.n_tokens, provenance, Some(hold), Vec::new());
            return Ok((found, lease));
        }
        self.pin_with_store(sequence, (&wanted, range), lease, control)
    }

    /// It also serves an exact request where there is no store.
    #[inline(never)]
    fn pin_with_store(
        &self,
        sequence: &Sequence,
        (wanted, range): (&Wanted, Range<usize>),
        mut lease: Lease,
        control: &Control,
    ) -> Result<(Match, Lease)> {
        let (resident, has_store) = (self.resident.as_ref(), self.store.is_some());
        let leased =
            resident.map(|it| it.lease(&sequence.content, (range.end, wanted), &self.budget, has_store));
        let mut leased = leased.transpose()?;
        let own = leased.as_ref().map_or_else(|| self.known(range.start), |leased| leased.lengths);
        let stored = self.survey((sequence, wanted, control), own, range.end).map(|mut survey| survey.pin());
        let (stored, parts) = stored.transpose()?.unzip();
        let (found, parts) = (self.in_tokens(own, stored, range.end), parts.unwrap_or_default());
        if let (Some(resident), Some(leased)) = (resident, leased.as_mut().filter(|_| !parts.is_empty())) {
            resident.lease_further(leased, found.n_tokens / self.block_tokens(), &self.budget)?;
        }
        self.charge(&mut lease, &parts, leased.as_ref().map_or(0, |leased| leased.new_bytes))?;
        let (hold, inherited) = leased.map(|leased| (leased.hold, leased.provenance)).unzip();
        let mut provenance = match &wanted.exact {
            Some(exact) => {
                let mut plan = exact.plan.clone();
                plan.trim(found.n_tokens);
                plan
            }
            None => self.seed(
                inherited.unwrap_or_else(|| sequence.provenance_at(found.resident_tokens)),
                &parts,
                &found,
            ),
        };
        // A rank cannot see whether its leader's pages are tainted.
        if wanted.takes_tainted && range.start > 0 {
            let seen = sequence.progress.lock().longest();
            if seen < range.start * self.block_tokens() {
                provenance.taint(seen);
            }
        }
        sequence.note_acquire(&found, &provenance);
        lease.fill(found.n_tokens, provenance, hold, parts);
        Ok((found, lease))
    }

    /// The provenance of a sequence that goes on from some blocks and the stored parts behind them.
    fn seed(&self, mut provenance: Provenance, parts: &[StoredPart], found: &Match) -> Provenance {
        let size = self.block_tokens();
        let plain = Origin::default();
        if provenance.is_plain() && parts.iter().all(|part| part.origin == plain) {
            return provenance;
        }
        // With no paged space, the first space that has parts takes its place.
        let leading = self.model.spine.or(parts.first().map(|part| part.space as usize));
        let (blocks, others): (Vec<_>, Vec<_>) =
            parts.iter().partition(|part| Some(part.space as usize) == leading);
        let held_taint = provenance.tainted_from();
        for part in blocks {
            provenance.trim(part.block * size);
            provenance.inherit(part.block * size, &part.origin);
        }
        // With no paged space, the lease also holds the resident blocks at which the parts lie.
        held_taint.into_iter().for_each(|first| provenance.taint(first));
        let differs =
            |part: &&StoredPart| provenance.origin((part.block + 1) * size).steps != part.origin.steps;
        let mut foreign: Vec<_> = others.iter().copied().filter(differs).collect();
        foreign.sort_by_key(|part| part.block);
        // A fetch puts a part beside its block, so from the first such part on no block may pass for exact.
        for (nth, part) in foreign.iter().enumerate() {
            provenance
                .join(if nth == 0 { (part.block + 1) * size } else { found.n_tokens }, &part.origin.steps);
        }
        for part in others.iter().filter(|part| part.origin.is_tainted) {
            provenance.taint(part.block * size);
        }
        provenance.seed(found.n_tokens);
        provenance
    }

    /// Counts a lease's stored parts against the budget. A resident cache counts the pages that they will fill.
    fn charge(&self, lease: &mut Lease, parts: &[StoredPart], own: u64) -> Result<()> {
        if parts.is_empty() {
            return Ok(());
        }
        let bytes = |part: &StoredPart| match self
            .resident
            .as_ref()
            .map(|resident| resident.page_set(part.space as usize))
        {
            Some(Ok(pages)) => pages.page_bytes,
            _ => part.pinned.source().len(),
        };
        let (charge, more) =
            self.budget.charge(parts.iter().map(|part| ((part.key, part.space), bytes(part))));
        lease.charge = Some(charge);
        self.budget.check(self.usage()?.leased_bytes - more, more, own)
    }

    /// Looks for a medium's encoder output, and with `pins` leases it as the only part.
    pub fn find_media(
        &self,
        sequence: &Sequence,
        (address, media): (Address, &Digest),
        pins: bool,
        control: &Control,
    ) -> Result<(Match, Lease)> {
        let (label, store) = (self.media_label(sequence, address, media)?, self.store()?);
        let (mut items, mut lease) = ([label.item()], Lease::new(sequence));
        let result = if pins {
            let (mut pinned, result) = store.pin(&mut items, control);
            let (key, origin) = (sequence.content.chain.media_key(media), Origin::default());
            let part =
                |pinned| StoredPart { space: address.space, block: 0, key, origin, pinned: Arc::new(pinned) };
            let parts = Vec::from_iter(pinned.pop().flatten().map(part));
            self.charge(&mut lease, &parts, 0)?;
            lease.fill(0, Provenance::default(), None, parts);
            result
        } else {
            store.locate(&mut items, false, control).1
        };
        let stop = match items[0].outcome {
            Outcome::Done => Stop::Complete,
            _ => stop_at(&items[0], &result, store.tiers() == 1)?,
        };
        Ok((Match::of(0, stop), lease))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cache::{CacheOptions, Marks, ResidentOptions},
        key::Identity,
    };

    #[test]
    fn keys_are_derived_only_as_far_as_a_match_goes() -> Result<()> {
        let options = CacheOptions {
            block_tokens: 2,
            resident: Some(ResidentOptions::new(20)),
            ..CacheOptions::default()
        };
        let cache = Cache::open(None, Identity::default().add(b"weights", b"test")?, options)?;
        let (earlier, sequence) = (cache.sequence_of_ids(&[7; 20])?, cache.sequence_of_ids(&[7; 1000])?);
        cache.publish_pages(&earlier, (0, 0), &mut Vec::from_iter(0..20), Marks::default(), None)?;
        let derived = || sequence.content.chain.digests(0).len();
        assert_eq!(derived(), 0);
        assert_eq!(cache.find(&sequence, Query::default(), &cache.control(None))?.n_tokens, 40);
        assert!(derived() <= 40);
        Ok(())
    }
}
