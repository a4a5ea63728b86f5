//! Pins, leases and uses, which count on a block and on all those before it.

use super::{
    classes::PURGED,
    tree::{Id, Tree},
};

impl Tree {
    pub fn pin(&mut self, mut id: Id) {
        if self.node(id).is_evictable() {
            self.classes.unlist(id, &self.nodes[id as usize]);
        }
        loop {
            let node = &mut self.nodes[id as usize];
            node.pins += 1;
            if node.pins > 1 || node.is_root() {
                return;
            }
            self.pinned += 1;
            id = node.parent;
        }
    }

    /// A block was in use until its last pin went, so its recency counts from then.
    pub fn unpin(&mut self, tail: Id) {
        let mut id = tail;
        loop {
            let node = &mut self.nodes[id as usize];
            node.pins -= 1;
            if node.pins > 0 || node.is_root() {
                return self.settle(tail);
            }
            node.last_use = self.now;
            self.pinned -= 1;
            let (parent, is_purged) = (node.parent, node.class == PURGED);
            if is_purged {
                self.empty_paged_slots(id);
            }
            id = parent;
        }
    }

    /// How many more blocks would be leased with this one.
    pub fn unleased(&self, id: Id) -> usize {
        self.lineage(id).take_while(|&id| self.node(id).leases == 0 && !self.node(id).is_root()).count()
    }

    /// Counts a lease on a pinned node, or with -1 its end.
    pub fn count_lease(&mut self, mut id: Id, change: i32) {
        loop {
            let node = &mut self.nodes[id as usize];
            let before = node.leases;
            node.leases = before.wrapping_add_signed(change);
            if before.min(node.leases) > 0 || node.is_root() {
                return;
            }
            self.leased = self.leased.wrapping_add_signed(change as isize);
            id = node.parent;
        }
    }

    /// Notes that one more request uses the last `blocks` blocks of a pinned chain.
    pub fn reuse(&mut self, mut id: Id, blocks: usize) {
        for _ in 0..blocks {
            let node = &mut self.nodes[id as usize];
            node.level = self.learning.ranker().reuse(node.usage(0), self.now);
            node.last_use = self.now;
            id = node.parent;
        }
    }
}
