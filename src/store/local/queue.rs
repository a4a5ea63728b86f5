//! The eviction queue: a four-way heap of entries by rank, lowest first.
//!
//! Readers raise an entry's rank without the lock, so a queued rank may be too low. Eviction
//! corrects it when the entry comes to the top. `lower_stale_ranks` corrects those that the policy lowered.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    cell::{Corrupt, Sound, require},
    entry::Id,
    writer::Writer,
};

const FAN_OUT: usize = 4;

type Node = (u64, Id);

impl Writer<'_> {
    pub fn node(&self, position: usize) -> Sound<Node> {
        self.table.queue_cells().get(position).ok_or(Corrupt)?.get()
    }

    fn place_node(&self, position: usize, (rank, id): Node) -> Sound<()> {
        self.table.queue_cells().get(position).ok_or(Corrupt)?.set(rank, id);
        self.table.positions().get(id as usize).ok_or(Corrupt)?.store(position as u32 + 1, Relaxed);
        Ok(())
    }

    fn position(&self, id: Id) -> Sound<Option<usize>> {
        let stored = self.table.positions().get(id as usize).ok_or(Corrupt)?.load(Relaxed);
        let Some(position) = (stored as usize).checked_sub(1) else { return Ok(None) };
        require(position < self.ledger.queued as usize && self.node(position)?.1 == id)?;
        Ok(Some(position))
    }

    /// Puts a node at a vacant position, or as far above or below it as order needs.
    pub fn settle(&self, mut position: usize, node: Node) -> Sound<()> {
        while position > 0 {
            let above = (position - 1) / FAN_OUT;
            let parent = self.node(above)?;
            if parent.0 <= node.0 {
                break;
            }
            self.place_node(position, parent)?;
            position = above;
        }
        loop {
            let first = position * FAN_OUT + 1;
            let mut lowest = (position, node);
            for below in first..(first + FAN_OUT).min(self.ledger.queued as usize) {
                let child = self.node(below)?;
                if child.0 < lowest.1.0 {
                    lowest = (below, child);
                }
            }
            self.place_node(position, lowest.1)?;
            if lowest.0 == position {
                return Ok(());
            }
            position = lowest.0;
        }
    }

    /// Does nothing if the entry is queued already.
    pub fn enqueue(&mut self, id: Id, rank: u64) -> Sound<()> {
        if self.position(id)?.is_none() {
            self.ledger.queued += 1;
            self.settle(self.ledger.queued as usize - 1, (rank, id))?;
        }
        Ok(())
    }

    /// Does nothing if the entry is not queued.
    pub fn dequeue(&mut self, id: Id) -> Sound<()> {
        let Some(position) = self.position(id)? else { return Ok(()) };
        self.table.positions()[id as usize].store(0, Relaxed);
        self.ledger.queued -= 1;
        let last = self.ledger.queued as usize;
        if position < last { self.settle(position, self.node(last)?) } else { Ok(()) }
    }

    pub fn pop_lowest(&mut self) -> Sound<Option<Node>> {
        if self.ledger.queued == 0 {
            return Ok(None);
        }
        let lowest = self.node(0)?;
        require(self.position(lowest.1)? == Some(0))?;
        self.dequeue(lowest.1).map(|()| Some(lowest))
    }

    pub fn clear_queue(&mut self) {
        (self.ledger.queued, self.ledger.unchecked) = (0, 0);
        let positions = self.table.positions().iter();
        positions
            .filter(|position| position.load(Relaxed) != 0)
            .for_each(|position| position.store(0, Relaxed));
    }
}
