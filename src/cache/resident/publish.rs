//! Taking an engine's pages as resident blocks, window pages and checkpoints.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    Departed, Hold, Marks, NO_PAGE, Resident,
    classes::ClassId,
    plan::Choice,
    slots::Claim,
    tree::{Id, Tree, halves},
};
use crate::{
    Result,
    cache::{observe::Leaving, sequence::Content},
    key::{Digest, Key, Provenance, SpaceKind},
    policy::Ranker,
};

const PREFETCHED: usize = 64;

/// What became of the pages of a publish. The last of them were refused, and stay the engine's. In a paged
/// space the duplicates come first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placed {
    pub duplicates: usize,
    pub stored: usize,
    /// For the engine to free: its own copies of the duplicates, and then the pages that were displaced.
    pub freed: Vec<u32>,
    pub displaced: usize,
}

/// A sequence, or a lease that is being fetched.
pub struct Publisher<'a> {
    pub content: &'a Content,
    pub provenance: &'a Provenance,
    /// It grows over all that is not refused.
    pub held: &'a mut Option<Hold>,
    /// Gets the space and block of each window page or checkpoint that the hold has let go of.
    pub released: Vec<(usize, usize)>,
    /// Gets what must be written back.
    pub departed: Vec<Departed>,
}

impl<'a> Publisher<'a> {
    pub fn new(content: &'a Content, provenance: &'a Provenance, held: &'a mut Option<Hold>) -> Self {
        Self { content, provenance, held, released: Vec::new(), departed: Vec::new() }
    }
}

impl Tree {
    /// The engine frees a refused page, so none may be the cache's. Gives how many leading pages `held` has
    /// in the same place, which are duplicates instead.
    #[cold]
    fn check_refusable(&self, held: Option<&Hold>, first: usize, pages: &[u32]) -> Result<usize> {
        let chain =
            held.into_iter().flat_map(|held| self.last_of(held.tail, held.blocks.saturating_sub(first)));
        let same = chain.zip(pages).take_while(|&(id, &page)| self.node(id).page == page).count();
        pages[same..].iter().try_for_each(|&page| self.owned.check_free(page)).map(|()| same)
    }

    /// The last `blocks` of a pinned chain gain these classes, and at least this priority.
    fn merge_marks(&mut self, mut id: Id, blocks: usize, Marks { classes, priority }: Marks) {
        for _ in 0..blocks {
            let node = &mut self.nodes[id as usize];
            let old = self.classes.get(node.class).marks;
            let merged = Marks { classes: old.classes | classes, priority: old.priority.max(priority) };
            // At the limit on classes, a block keeps its marks.
            if merged != old
                && let Ok(class) = self.classes.intern(merged)
            {
                self.classes.reassign(node, class);
            }
            id = node.parent;
        }
    }

    /// Adds blocks behind a pinned one, and moves its pin to the last of them.
    fn grow(&mut self, tail: Id, (digests, pages): (&[Digest], &[u32]), ends: bool, class: ClassId) -> Id {
        let (keys, mut levels) =
            (digests.iter().map(Key::from), SmallVec::<[u8; 256]>::from_elem(0, pages.len()));
        self.learning.ranker().admit_chain(
            keys.clone().map(|key| halves(key)[1]),
            ends,
            self.now,
            &mut levels,
        );
        self.returned += levels.iter().filter(|&&level| Ranker::has_returned(level)).count();
        self.add_chain(
            tail,
            class,
            keys.zip(pages).zip(&levels).map(|((key, &page), &level)| (key, page, level)),
        )
    }

    /// How many of the blocks from `first` on get a place beside the other variants of their keys.
    fn admit_variants(
        &mut self,
        digests: &[Digest],
        first: usize,
        provenance: &Provenance,
        quota: usize,
    ) -> usize {
        for (block, key) in (first..).zip(digests[first..].iter().map(Key::from)) {
            if self.find(key).is_none() {
                break;
            }
            if !self.admit_variant(key, &provenance.origin((block + 1) * self.block_tokens), quota) {
                return block - first;
            }
        }
        digests.len() - first
    }
}

impl Resident {
    /// `pages[i]` holds block `first + i` of a space, which must be whole, and is replaced by the resident
    /// page if it is a duplicate.
    #[inline(always)]
    pub fn publish(
        self: &Arc<Self>,
        who: &mut Publisher<'_>,
        space: usize,
        (first, pages): (usize, &mut [u32]),
        marks: Marks,
    ) -> Result<Placed> {
        who.held.iter().try_for_each(|held| held.check_is_of(self))?;
        let Some(index) = self.slots_of(space)? else {
            return self.publish_blocks(who, (first, pages), marks, first);
        };
        if self.model.spine.is_none() {
            let (held, end) = (who.held.as_ref().map_or(0, |held| held.blocks), first + pages.len());
            let start = held.min(end - 1);
            self.publish_blocks(who, (start, &mut vec![NO_PAGE; end - start]), marks, first)?;
        }
        self.with(|tree| publish_slots(tree, who, index, first, pages))
    }

    /// Hands back up to `most` pages, as many as `target` of them live ones of no higher priority.
    fn displace(&self, tree: &mut Tree, choice: Choice, freed: &mut Vec<u32>, departed: &mut Vec<Departed>) {
        let is_busy = self.busy(self.model.spine);
        if tree.is_hybrid() {
            let verdict =
                tree.verdict_on(Choice { most: usize::MAX, ..choice }, None, choice.most, &is_busy).1;
            self.tell_of_verdict(tree, &verdict, Leaving::Displaced);
            self.execute(tree, verdict, departed);
            tree.plan(Choice { target: 0, ..choice }, &is_busy);
        } else {
            tree.plan(choice, &is_busy);
        }
        self.tell_of_plan(tree, Leaving::Displaced);
        self.make_room(tree, freed, departed);
    }

    /// The sequence has come at least as far as the block `position`.
    #[inline(always)]
    fn publish_blocks(
        self: &Arc<Self>,
        who: &mut Publisher<'_>,
        (first, pages): (usize, &mut [u32]),
        marks: Marks,
        position: usize,
    ) -> Result<Placed> {
        let Publisher { content, provenance, held, released, departed } = who;
        let (mut placed, end) = (Placed::default(), first + pages.len());
        let digests = &content.chain.digests(end)[..end];
        let known = held.as_ref().map_or(0, |held| held.blocks);
        let returned = self.with(|tree| {
            digests[first..].iter().take(PREFETCHED).for_each(|digest| tree.prefetch_places(digest.into()));
            let (found, tail) = tree.follow(digests, content.tenant, Hold::found(held.as_ref()), provenance);
            if found < first || held.as_ref().is_some_and(|held| held.is_purged(tree)) {
                placed.duplicates = tree.check_refusable(held.as_ref(), first, pages)?;
                return Ok(0);
            }
            tree.journal.iter().filter(|_| found < end).try_for_each(|journal| journal.check_room())?;
            tree.classes.intern(marks)?;
            let duplicates = found - first;
            let mut resident = vec![0; duplicates];
            let chain = tail.into_iter().flat_map(|tail| tree.lineage(tail));
            resident.iter_mut().rev().zip(chain).for_each(|(page, id)| *page = tree.node(id).page);
            tree.owned.claim(pages, &resident)?;

            // Nothing fails from here on.
            let tail = tail.unwrap_or_else(|| tree.root(content.tenant));
            tree.pin(tail);
            tree.tick(end.saturating_sub(known));
            tree.reuse(tail, found.saturating_sub(known));
            if let Some(held) = held.as_mut().filter(|_| tree.is_hybrid()) {
                held.slide(tree, position, released);
            }
            for (page, resident) in
                pages.iter_mut().zip(resident).filter(|(page, resident)| **page != *resident)
            {
                tree.owned.flip(*page);
                placed.freed.push(std::mem::replace(page, resident));
            }
            let (new, copies) = (&pages[duplicates..], placed.freed.len());
            let has_variants = tree.has_variants || !provenance.is_plain();
            let quota = self.options.max_variants as usize;
            let admitted =
                if has_variants { tree.admit_variants(digests, found, provenance, quota) } else { new.len() };
            let target = (tree.blocks + admitted).saturating_sub(self.capacity);
            // The pages of a variant that gave way come back as far as the engine has room for them.
            let most = if has_variants { pages.len() - copies } else { target };
            if most > 0 {
                let choice =
                    Choice { classes: u64::MAX, max_priority: marks.priority, protected: 0, target, most };
                self.displace(tree, choice, &mut placed.freed, departed);
                placed.displaced = placed.freed.len() - copies;
            }
            let stored = admitted.min(self.capacity - tree.blocks);
            new[stored..].iter().for_each(|&page| tree.owned.flip(page));

            let is_known = |digest: &&Digest| has_variants && tree.find((*digest).into()).is_some();
            let announced = found + digests[found..found + stored].iter().take_while(is_known).count();
            let (class, ends) = (tree.classes.intern(marks)?, found + stored == content.chain.blocks());
            let new_tail = tree.grow(tail, (&digests[found..found + stored], &new[..stored]), ends, class);
            if !provenance.is_plain() {
                for (block, id) in (found..).zip(tree.last_of(new_tail, stored)) {
                    tree.set_origin(id, &provenance.origin((block + 1) * tree.block_tokens));
                }
            }
            tree.classes.get(class).blocks += stored;
            tree.blocks += stored;
            tree.pinned += stored;
            tree.merge_marks(tail, duplicates, marks);
            if let Some(journal) = tree.journal.as_mut().filter(|_| announced < found + stored) {
                journal.stored(content, digests, announced..found + stored);
            }
            self.hand_over(tree, new_tail, found + stored, held);
            (placed.duplicates, placed.stored) = (duplicates, stored);
            Ok(std::mem::take(&mut tree.returned))
        })?;
        self.model.observer.placed(end - first, &placed, returned);
        Ok(placed)
    }
}

/// Gives pages to blocks that the publisher holds, and makes entries of the lengths that they complete.
fn publish_slots(
    tree: &mut Tree,
    who: &mut Publisher<'_>,
    index: usize,
    first: usize,
    pages: &mut [u32],
) -> Result<Placed> {
    let (held, slots) = (who.held.as_ref(), &tree.slots[index]);
    let ids = held.map(|held| tree.last_of(held.tail, held.blocks.saturating_sub(first))).unwrap_or_default();
    let (is_purged, is_paged) =
        (held.is_some_and(|held| held.is_purged(tree)), slots.kind == SpaceKind::Paged);
    let has_gap = is_paged && first > 0 && ids.first().is_some_and(|&id| !slots.has(tree.node(id).parent));
    // A page goes only beside blocks that were computed as it was, or a clean match could get tainted state.
    let is_taken = |&(block, (&id, &page)): &(usize, (&Id, &u32))| {
        let is_alike = tree.origin(id) == who.provenance.origin((block + 1) * tree.block_tokens);
        (page != NO_PAGE && slots.get(id).page == page) || (is_alike && !is_purged && !has_gap)
    };
    let taken = (first..).zip(ids.iter().zip(&*pages)).take_while(is_taken).count();
    pages[taken..].iter().try_for_each(|&page| slots.owned.check_free(page))?;
    let resident: Vec<u32> = ids[..taken].iter().map(|&id| slots.get(id).page).collect();
    let (span, mut placed) = (slots.span, Placed::default());
    tree.slots[index].owned.claim(pages, &resident)?;
    pages[taken..].iter().for_each(|&page| tree.slots[index].owned.flip(page));
    let Some(held) = who.held.as_mut().filter(|_| taken > 0) else { return Ok(placed) };

    for ((page, resident), &id) in pages.iter_mut().zip(resident).zip(&ids) {
        if resident == NO_PAGE {
            tree.slots[index].fill(id, *page);
            placed.stored += 1;
        } else if *page != resident {
            tree.slots[index].owned.flip(*page);
            placed.freed.push(std::mem::replace(page, resident));
        }
    }
    placed.duplicates = taken - placed.stored;
    let claims =
        (first as u32..).zip(&ids[..taken]).map(|(block, &id)| Claim { index: index as u32, id, block });
    held.claim(tree, claims.filter(|_| !is_paged));
    tree.tick(0);
    for (at, &id) in ids.iter().enumerate().take(taken + span - 1).filter(|_| !is_purged) {
        if at < taken && tree.can_resume(id) {
            tree.refresh_entry(id, first + at + 1);
        }
        tree.complete_entry(id, first + at + 1);
    }
    Ok(placed)
}
