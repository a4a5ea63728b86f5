//! Taking an engine's pages as resident blocks.

use std::sync::Arc;

use super::{
    Departed, Hold, Marks, PageList, Resident,
    classes::ClassId,
    plan::Choice,
    tree::{Id, Tree, halves},
};
use crate::{Result, cache::sequence::Content, key::Key};

const PREFETCHED: usize = 64;

/// What became of the pages of a publish. In order, they were duplicates, then stored, then refused. A
/// refused page stays the engine's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placed {
    pub duplicates: usize,
    pub stored: usize,
    /// For the engine to free: its own copies of the duplicates, and then the pages that were displaced.
    pub freed: PageList,
    pub displaced: usize,
}

impl Tree {
    /// Marks the pages as the cache's, all or none, but for those that `resident` has in the same place.
    fn claim(&mut self, pages: &[u32], resident: &[u32]) -> Result<()> {
        let new = || pages.iter().enumerate().filter(|&(index, page)| resident.get(index) != Some(page));
        for (claimed, (_, &page)) in new().enumerate() {
            if let Err(error) = self.owned.check_free(page) {
                new().take(claimed).for_each(|(_, &page)| self.owned.flip(page));
                return Err(error);
            }
            self.owned.flip(page);
        }
        Ok(())
    }

    /// The engine frees a refused page, so none may be the cache's. Gives how many leading pages `held` has
    /// in the same place, which are duplicates instead.
    #[cold]
    fn check_refusable(&self, held: Option<&Hold>, first: usize, pages: &[u32]) -> Result<usize> {
        let chain = held.into_iter().flat_map(|held| self.lineage(held.tail).take(held.blocks));
        let own: PageList = chain.map(|id| self.node(id).page).collect();
        let same = own.iter().rev().skip(first).zip(pages).take_while(|(own, page)| own == page).count();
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
    fn grow(&mut self, mut tail: Id, blocks: impl Iterator<Item = (Key, u32, bool)>, class: ClassId) -> Id {
        for (key, page, is_last) in blocks {
            let level = self.learning.ranker().admit(halves(key)[1], is_last, self.now);
            tail = self.add(key, tail, page, class, level);
            self.node_mut(tail).pins = 1;
        }
        tail
    }
}

impl Resident {
    /// `pages[i]` holds block `first + i`, which must be whole, and is replaced by the resident page if that
    /// block is a duplicate. `held` grows over all that was not refused.
    pub fn publish(
        self: &Arc<Self>,
        (content, held): (&Content, &mut Option<Hold>),
        (first, pages): (usize, &mut [u32]),
        marks: Marks,
    ) -> Result<(Placed, Vec<Departed>)> {
        held.iter().try_for_each(|held| held.check_is_of(self))?;
        let (mut placed, mut departed, end) = (Placed::default(), Vec::new(), first + pages.len());
        let digests = &content.chain.digests(end)[..end];
        self.with(|tree| {
            let known = held.as_ref().map_or(0, |held| held.blocks);
            digests[first..].iter().take(PREFETCHED).for_each(|digest| tree.prefetch_bucket(digest.into()));
            let (found, tail) = tree.longest(digests, known);
            if found < first || held.as_ref().is_some_and(|held| held.is_purged(tree)) {
                placed.duplicates = tree.check_refusable(held.as_ref(), first, pages)?;
                return Ok(());
            }
            tree.journal.iter().filter(|_| found < end).try_for_each(|journal| journal.check_room())?;
            tree.classes.intern(marks)?;
            let duplicates = found - first;
            let mut resident = PageList::from_elem(0, duplicates);
            let chain = tail.into_iter().flat_map(|tail| tree.lineage(tail));
            resident.iter_mut().rev().zip(chain).for_each(|(page, id)| *page = tree.node(id).page);
            tree.claim(pages, &resident)?;

            // Nothing fails from here on.
            let tail = tail.unwrap_or_else(|| tree.root(content.tenant));
            tree.pin(tail);
            tree.tick(end.saturating_sub(known));
            tree.reuse(tail, found.saturating_sub(known));
            for (page, resident) in
                pages.iter_mut().zip(resident).filter(|(page, resident)| **page != *resident)
            {
                tree.owned.flip(*page);
                placed.freed.push(std::mem::replace(page, resident));
            }
            let new = &pages[duplicates..];
            let target = (tree.blocks + new.len()).saturating_sub(self.capacity);
            if target > 0 {
                let (classes, max_priority) = (u64::MAX, marks.priority);
                placed.displaced =
                    self.plan(tree, Choice { classes, max_priority, protected: 0, target, most: target });
                departed = self.make_room(tree, &mut placed.freed);
            }
            let stored = new.len().min(self.capacity - tree.blocks);
            new[stored..].iter().for_each(|&page| tree.owned.flip(page));

            let (class, last) = (tree.classes.intern(marks)?, content.chain.blocks());
            let blocks = (found..).zip(&new[..stored]);
            let blocks = blocks.map(|(block, &page)| (Key::from(&digests[block]), page, block + 1 == last));
            let new_tail = tree.grow(tail, blocks, class);
            tree.classes.get(class).blocks += stored;
            tree.blocks += stored;
            tree.pinned += stored;
            tree.merge_marks(tail, duplicates, marks);
            if let Some(journal) = tree.journal.as_mut().filter(|_| stored > 0) {
                journal.stored(content, digests, found..found + stored);
            }
            self.hand_over(tree, new_tail, found + stored, held);
            (placed.duplicates, placed.stored) = (duplicates, stored);
            Ok(())
        })?;
        Ok((placed, departed))
    }
}
