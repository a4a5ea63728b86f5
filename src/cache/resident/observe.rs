//! Finds the keys of the blocks that are about to leave the tree, for the cache's observer.

use super::{
    Resident,
    classes::PURGED,
    condemn::Verdict,
    tree::{Id, Tree},
};
use crate::{
    cache::observe::{Leaving, Remainder},
    records::is_full,
};

impl Resident {
    /// `going` also counts the blocks that were told of when they were purged or condemned.
    #[inline]
    pub(super) fn tell_of(
        &self,
        tree: &Tree,
        ids: impl ExactSizeIterator<Item = Id>,
        going: usize,
        why: Leaving,
    ) {
        let left = Remainder { blocks: tree.blocks.saturating_sub(going), pinned: tree.pinned };
        self.model.observer.leaving(why, ids.map(|id| tree.node(id).key), left);
    }

    #[inline]
    pub(super) fn tell_of_plan(&self, tree: &Tree, why: Leaving) {
        let going = tree.planned().len();
        if tree.classes.0[usize::from(PURGED)].blocks == 0 {
            return self.tell_of(tree, tree.planned(), going, why);
        }
        let live: Vec<_> = tree.planned().filter(|&id| tree.node(id).class != PURGED).collect();
        self.tell_of(tree, live.into_iter(), going, why);
    }

    /// A block that loses only its entry is told of too, since nothing resumes there any more.
    pub(super) fn tell_of_verdict(&self, tree: &Tree, verdict: &Verdict, why: Leaving) {
        let ids: Vec<_> = verdict.ids().collect();
        self.tell_of(tree, ids.iter().copied(), ids.len(), why);
    }

    /// The caller counts them, as `Tree::purge` says how many there were.
    pub(super) fn tell_of_purge(&self, tree: &Tree, roots: &[Id]) {
        if is_full() {
            let ids: Vec<_> =
                roots.iter().flat_map(|&root| tree.subtree(root).into_iter().skip(1).rev()).collect();
            let going = ids.len() + tree.classes.0[usize::from(PURGED)].blocks;
            self.tell_of(tree, ids.into_iter(), going, Leaving::Purged);
        }
    }
}
