//! What an index must answer, from a plain map of ids for each worker and tier.

use std::collections::{BTreeMap, HashSet};

use kvloft::{
    event::{Tier, Worker},
    index::Overlap,
    key::routing::chain_after,
};

struct Block {
    /// Its chain hash stands for its whole prefix.
    chain: u64,
    copies: u32,
}

#[derive(Default)]
pub struct Model {
    pub count_copies: bool,
    workers: BTreeMap<Worker, [BTreeMap<u64, Block>; 3]>,
}

impl Model {
    /// Says whether the event is good.
    pub fn insert(
        &mut self,
        worker: Worker,
        tier: Tier,
        parent: Option<u64>,
        ids: &[u64],
        hashes: &[u64],
    ) -> bool {
        let tiers = self.workers.entry(worker).or_default();
        let find =
            |id| [&tiers[tier as usize]].into_iter().chain(tiers.iter()).find_map(|blocks| blocks.get(&id));
        let parent_chain = parent.and_then(find).map(|block| block.chain);
        let is_own_parent =
            parent.is_some_and(|id| ids.contains(&id)) || ids.windows(2).any(|pair| pair[0] == pair[1]);
        if is_own_parent || parent.is_some() != parent_chain.is_some() {
            return false;
        }
        for (&id, chain) in ids.iter().zip(chain_after(parent_chain, hashes)) {
            match tiers[tier as usize].get_mut(&id) {
                Some(block) if block.chain == chain => block.copies += u32::from(self.count_copies),
                _ => drop(tiers[tier as usize].insert(id, Block { chain, copies: 1 })),
            }
        }
        true
    }

    pub fn remove(&mut self, worker: Worker, tier: Tier, ids: &[u64]) {
        let blocks = &mut self.workers.entry(worker).or_default()[tier as usize];
        for id in ids {
            match blocks.get_mut(id) {
                Some(block) if block.copies > 1 => block.copies -= 1,
                _ => drop(blocks.remove(id)),
            }
        }
    }

    pub fn clear(&mut self, worker: Worker, tiers: &[Tier]) {
        tiers.iter().for_each(|&tier| self.workers.entry(worker).or_default()[tier as usize].clear());
    }

    pub fn blocks(&self) -> [usize; 3] {
        [0, 1, 2].map(|tier| self.workers.values().map(|tiers| tiers[tier].len()).sum())
    }

    pub fn device_chains(&self) -> HashSet<u64> {
        self.workers.values().flat_map(|tiers| tiers[0].values().map(|block| block.chain)).collect()
    }

    pub fn query(&self, hashes: &[u64]) -> Vec<Overlap> {
        let row = |(&worker, tiers): (&Worker, &[BTreeMap<u64, Block>; 3])| {
            let mut held = HashSet::new();
            let blocks = tiers.each_ref().map(|blocks| {
                held.extend(blocks.values().map(|block| block.chain));
                chain_after(None, hashes).take_while(|chain| held.contains(chain)).count() as u32
            });
            Overlap::new(worker, blocks)
        };
        self.workers.iter().map(row).filter(|row| row.blocks[2] > 0).collect()
    }
}
