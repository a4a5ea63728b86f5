//! Tells the cache's observer of the calls that take blocks out of the tree, and finds those blocks' keys.

use super::{
    Commit, Evict, Resident,
    classes::PURGED,
    condemn::Verdict,
    tree::{Id, Tree},
};
use crate::{
    cache::observe::Leaving,
    key::{Key, Tenant},
    records::{
        action::{Action, Demand},
        is_full, record,
    },
};

impl Resident {
    #[inline]
    pub(super) fn tell_of(&self, tree: &Tree, ids: impl ExactSizeIterator<Item = Id>, why: Leaving) {
        self.model.observer.leaving(why, ids.map(|id| tree.node(id).key));
    }

    /// `index` is of the slots that the request's space has.
    #[inline]
    pub(super) fn tell_of_demand(
        &self,
        tree: &Tree,
        (request, index): (&Evict, Option<usize>),
        key: Option<Key>,
    ) {
        let &Evict { space, target_bytes, max_bytes, max_pages, classes, protected_bytes, commit } = request;
        if commit == Commit::Never {
            return;
        }
        self.model.observer.acted(|| {
            let slots = index.map(|index| &tree.slots[index]);
            let (filled, owned) =
                slots.map_or((tree.blocks, &tree.owned), |slots| (slots.filled, &slots.owned));
            Action::Demand(Demand {
                space,
                pages: (filled + owned.loose.len()) as u32,
                key: key.map(|key| record::Id(key.tail())),
                target_bytes,
                max_bytes,
                max_pages: max_pages.try_into().unwrap_or(u32::MAX),
                classes,
                protected_bytes,
                if_met: commit == Commit::IfMet,
            })
        });
    }

    /// Purged blocks have been told of already.
    #[inline]
    pub(super) fn tell_of_plan(&self, tree: &Tree, why: Leaving) {
        if tree.classes.0[usize::from(PURGED)].blocks == 0 {
            return self.tell_of(tree, tree.planned(), why);
        }
        let live: Vec<_> = tree.planned().filter(|&id| tree.node(id).class != PURGED).collect();
        self.tell_of(tree, live.into_iter(), why);
    }

    /// A block that loses only its entry is told of too, since nothing resumes there any more.
    pub(super) fn tell_of_verdict(&self, tree: &Tree, verdict: &Verdict, why: Leaving) {
        self.tell_of(tree, Vec::from_iter(verdict.ids()).into_iter(), why);
    }

    /// The caller counts them, as `Tree::purge` says how many there were.
    pub(super) fn tell_of_purge(&self, tree: &Tree, roots: &[Id]) {
        let observer = &self.model.observer;
        for &root in roots.iter().filter(|_| is_full()) {
            observer.acted(|| Action::PurgeTenant { tenant: observer.tenant(Tenant(tree.node(root).key.0)) });
            self.tell_of(tree, tree.subtree(root).into_iter().skip(1).rev(), Leaving::Purged);
        }
    }
}
