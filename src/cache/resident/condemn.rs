//! Evicting from a hybrid model's tree: an entry goes whole, with every block that only it had a use for.
//!
//! What is condemned is hidden, and its pages are then handed back like those of a purge.

use std::{cmp::Reverse, collections::BinaryHeap};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Departed,
    plan::Choice,
    tree::{HAS_ENTRY, Id, NONE, Tree, halves},
};
use crate::key::{SpaceKind, Tenant};

/// An entry or a tail, and the blocks that are of no use without it.
struct Sentence {
    id: Id,
    /// The first of those blocks. All the others lie behind it.
    top: Id,
    doomed: Vec<Id>,
}

/// What an eviction would do. Making it changes nothing.
#[derive(Default)]
pub struct Verdict {
    sentences: Vec<Sentence>,
    /// The pages that it frees in the space that was asked for.
    pub gain: usize,
    dropped: FxHashSet<Id>,
    gone: FxHashSet<Id>,
    /// For each slot of that space, how many of its entries go.
    released: FxHashMap<Id, u32>,
}

impl Verdict {
    /// The blocks that go, and those that lose their entries.
    pub fn ids(&self) -> impl Iterator<Item = Id> {
        self.sentences.iter().flat_map(|Sentence { id, doomed, .. }| {
            doomed.iter().chain(doomed.is_empty().then_some(id)).copied()
        })
    }
}

impl Tree {
    /// Adds a block and those behind it but `skipped`, or says that one of them has a use.
    fn gather_unused(
        &self,
        top: Id,
        skipped: Id,
        entry: Id,
        verdict: &Verdict,
        unused: &mut Vec<Id>,
    ) -> bool {
        let mut unvisited = vec![top];
        while let Some(id) = unvisited.pop() {
            let node = self.node(id);
            unvisited.extend(Some(node.next_sibling).filter(|&next| id != top && next != NONE));
            if id == skipped || verdict.gone.contains(&id) {
                continue;
            }
            if node.pins > 0 || (node.has(HAS_ENTRY) && id != entry && !verdict.dropped.contains(&id)) {
                return false;
            }
            unused.push(id);
            unvisited.extend(Some(node.first_child).filter(|&child| child != NONE));
        }
        true
    }

    /// What is of no use once the entry at `entry`, if any, has gone. The search begins at `id`.
    fn sentence(&self, id: Id, entry: Id, verdict: &Verdict) -> Sentence {
        let mut sentence = Sentence { id, top: NONE, doomed: Vec::new() };
        for above in self.lineage(id).take_while(|&id| !self.node(id).is_root()) {
            let known = sentence.doomed.len();
            if !self.gather_unused(above, sentence.top, entry, verdict, &mut sentence.doomed) {
                sentence.doomed.truncate(known);
                break;
            }
            sentence.top = above;
        }
        sentence
    }

    /// The pages that a sentence frees among these slots, or with none among the blocks.
    fn freed_by(&self, sentence: &Sentence, index: Option<usize>, verdict: &Verdict) -> Vec<u32> {
        let Some(index) = index else {
            return sentence.doomed.iter().map(|&id| self.node(id).page).collect();
        };
        let slots = &self.slots[index];
        let ids: Vec<Id> = if slots.kind == SpaceKind::Paged {
            sentence.doomed.iter().copied().filter(|&id| slots.has(id)).collect()
        } else {
            let others = |id: Id| slots.get(id).entries - verdict.released.get(&id).unwrap_or(&0) - 1;
            self.span_of(index, sentence.id)
                .filter(|&id| others(id) == 0 && slots.get(id).pins == 0)
                .collect()
        };
        ids.into_iter().map(|id| slots.get(id).page).collect()
    }

    /// How many pages a space has in the classes of a choice.
    fn eligible(&self, choice: &Choice, index: Option<usize>) -> usize {
        match index.map(|index| &self.slots[index]) {
            _ if choice.protected == 0 => usize::MAX,
            Some(slots) => slots.filled_nodes().filter(|&id| self.is_admitted(choice, id)).count(),
            None => self.admitted_blocks(choice),
        }
    }

    /// Chooses entries until they free the target in one space. `choice.most` bounds what that space loses.
    fn condemn(&self, choice: Choice, index: Option<usize>, is_busy: impl Fn(u32) -> bool) -> Verdict {
        let (mut verdict, mut useful) = (Verdict::default(), 0);
        let most = choice.most.min(self.eligible(&choice, index).saturating_sub(choice.protected));
        // Only a tail frees blocks, while any entry may free a window or a checkpoint.
        let sparse = index.filter(|&index| self.slots[index].kind != SpaceKind::Paged);
        let (mut entries, mut tails) = (self.entries.order.iter().map(|rank| rank.3), BinaryHeap::new());
        let mut bereft: FxHashMap<Id, u32> = FxHashMap::default();
        if sparse.is_none() {
            tails.extend(self.first_tails(&choice, false));
        }
        while verdict.gain < choice.target.min(most) {
            let next = if sparse.is_some() {
                entries.next()
            } else {
                tails.pop().map(|Reverse((_, id, is_listed))| {
                    tails.extend(self.next_tail(id).filter(|_| is_listed));
                    id
                })
            };
            let Some(id) = next else { break };
            let is_in_use = sparse.is_some_and(|index| self.slots[index].get(id).pins > 0);
            if is_in_use || verdict.gone.contains(&id) || !self.is_admitted(&choice, id) {
                continue;
            }
            let sentence = self.sentence(id, id, &verdict);
            let freed = self.freed_by(&sentence, index, &verdict);
            if verdict.gain + freed.len() > most
                || freed.iter().any(|&page| is_busy(page))
                || !sentence.doomed.iter().all(|&id| self.is_admitted(&choice, id))
            {
                continue;
            }
            for id in sparse.into_iter().flat_map(|index| self.span_of(index, id)) {
                *verdict.released.entry(id).or_default() += 1;
            }
            if sparse.is_none() {
                let above = self.node(sentence.top).parent;
                let (node, lost) = (self.node(above), bereft.entry(above).or_default());
                *lost += 1;
                if *lost == node.children && node.pins == 0 && !node.is_root() {
                    tails.push(Reverse((self.rank(node), above, false)));
                }
            }
            verdict.dropped.insert(id);
            verdict.gone.extend(&sentence.doomed);
            verdict.sentences.push(sentence);
            verdict.gain += freed.len();
            useful = if freed.is_empty() { useful } else { verdict.sentences.len() };
        }
        verdict.sentences.truncate(useful);
        verdict
    }

    /// How many pages of a space wait to be handed back, up to `room`, and what else must go for the target.
    pub fn verdict_on(
        &mut self,
        choice: Choice,
        index: Option<usize>,
        room: usize,
        is_busy: impl Fn(u32) -> bool,
    ) -> (usize, Verdict) {
        let waiting = match index {
            Some(index) => self.slots[index].owned.waiting(room, &is_busy),
            None => self.plan(Choice { target: 0, most: room, ..choice }, &is_busy),
        };
        self.abandon_plan();
        let (target, most) = (choice.target.min(room).saturating_sub(waiting), choice.most - waiting);
        (waiting, self.condemn(Choice { target, most, ..choice }, index, is_busy))
    }

    /// Walks each block once, however many entries lie on a chain.
    fn remembered_tenant(&self, id: Id, known: &mut FxHashMap<Id, Tenant>) -> Tenant {
        let unknown: Vec<_> = self.lineage(id).take_while(|id| !known.contains_key(id)).collect();
        let above = unknown.last().map_or(id, |&last| self.node(last).parent);
        let tenant = known.get(&above).copied().unwrap_or_else(|| self.tenant(id));
        known.extend(unknown.into_iter().map(|id| (id, tenant)));
        tenant
    }

    /// All the pages of a verdict's entries and blocks, each space's heads first.
    pub fn condemned(&self, verdict: &Verdict) -> Vec<Departed> {
        let (mut departed, mut seen) = (Vec::new(), FxHashSet::default());
        let mut tenants = FxHashMap::default();
        for Sentence { id, top, doomed } in verdict.sentences.iter().rev() {
            let tenant = self.remembered_tenant(*id, &mut tenants);
            let is_covered = doomed.is_empty() || seen.contains(&(None, *top));
            let mut blocks = if is_covered { Vec::new() } else { self.subtree(*top) };
            blocks.retain(|&id| seen.insert((None, id)));
            departed.extend(blocks.iter().filter_map(|&id| self.departure(tenant, id, None)));
            for (index, slots) in self.slots.iter().enumerate() {
                let ids = match slots.kind {
                    SpaceKind::Paged => blocks.clone(),
                    _ if self.can_resume(*id) => self.last_of(*id, slots.span).to_vec(),
                    _ => Vec::new(),
                };
                let new = ids.into_iter().filter(|&id| seen.insert((Some(index), id)));
                departed.extend(new.filter_map(|id| self.departure(tenant, id, Some(index))));
            }
        }
        departed
    }

    pub fn execute(&mut self, verdict: Verdict) {
        for Sentence { id, top, doomed } in verdict.sentences {
            for node in doomed.iter().map(|&id| self.node(id)) {
                self.learning.ranker().evict(halves(node.key)[1], node.usage(0), self.now, self.blocks);
            }
            self.drop_entry(id);
            if top != NONE {
                self.bury(top);
            }
        }
    }

    /// Hides an unpinned block, all that lie behind it, and those before it that have no other use.
    pub fn bury_with_heads(&mut self, id: Id) {
        let above = self.node(id).parent;
        let is_in_tree = self.is_hybrid() && !self.node(above).is_root();
        self.bury(id);
        if is_in_tree && let top @ 1.. = self.sentence(above, NONE, &Verdict::default()).top {
            self.bury(top);
        }
    }
}
