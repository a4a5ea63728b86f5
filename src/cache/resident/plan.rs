//! Choosing the blocks to evict, apart from evicting them, so that a request can be asked about first.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    ops::Bound::{Excluded, Unbounded},
};

use smallvec::SmallVec;

use super::{
    NO_PAGE,
    classes::{Class, ClassId, PURGED},
    tree::{Id, Node, Tree, halves},
};
use crate::{
    key::{Key, Origin, Tenant},
    policy::Usage,
};

/// The lowest goes first: a rank, a block, and whether it is listed in its class.
type Candidate = (u64, Id, bool);

/// Blocks that are about to go, tails first. Their parents' counts of children are lowered already.
#[derive(Default)]
pub struct Plan {
    victims: Vec<Id>,
    runs: Vec<Run>,
    candidates: BinaryHeap<Reverse<Candidate>>,
}

/// Victims that were used alike, each the parent of the one before.
#[derive(Clone, Copy)]
struct Run {
    length: usize,
    /// Whether the first is listed in its class.
    is_listed: bool,
}

/// Which blocks an eviction may take. Purged ones are always taken, and first.
#[derive(Clone, Copy)]
pub struct Choice {
    pub classes: u64,
    pub max_priority: i8,
    /// How many blocks of those classes must stay.
    pub protected: usize,
    pub target: usize,
    pub most: usize,
}

/// An evicted page, as the store names it.
pub struct Departed {
    pub tenant: Tenant,
    pub key: Key,
    pub origin: Origin,
    pub parent: Option<(Key, Origin)>,
    /// `None` is the first paged one.
    pub space: Option<usize>,
    pub priority: i8,
    pub page: u32,
}

impl Choice {
    fn admits(&self, class: &Class) -> bool {
        class.marks.classes & self.classes != 0 && class.marks.priority <= self.max_priority
    }
}

impl Tree {
    #[inline]
    fn rank_of(&self, class: ClassId, level: u8, last_use: u64) -> u64 {
        let priority = self.classes.0[usize::from(class)].marks.priority;
        if class == PURGED {
            0
        } else {
            self.learning.ranker().rank(Usage { last_use, level, priority }).max(1)
        }
    }

    #[inline]
    pub fn rank(&self, node: &Node) -> u64 {
        self.rank_of(node.class, node.level, node.last_use)
    }

    pub fn is_admitted(&self, choice: &Choice, id: Id) -> bool {
        self.node(id).class != PURGED && choice.admits(&self.classes.0[usize::from(self.node(id).class)])
    }

    pub fn admitted_blocks(&self, choice: &Choice) -> usize {
        let live = self.classes.0.iter().skip(usize::from(PURGED) + 1);
        live.filter(|class| choice.admits(class)).map(|class| class.blocks).sum()
    }

    /// The first tail of each list that a choice takes from.
    pub fn first_tails(
        &self,
        choice: &Choice,
        with_purged: bool,
    ) -> impl Iterator<Item = Reverse<Candidate>> {
        let is_taken = move |&(id, class): &(ClassId, &Class)| {
            class.blocks > 0 && if id == PURGED { with_purged } else { choice.admits(class) }
        };
        // The lists say all that a rank needs, so no node is read for one that is not taken.
        (0..).zip(&self.classes.0).filter(is_taken).flat_map(move |(class, lists)| {
            (0..).zip(&lists.tails).filter_map(move |(level, tails)| {
                tails.first().map(|&(last_use, id)| Reverse((self.rank_of(class, level, last_use), id, true)))
            })
        })
    }

    /// The one after a listed tail.
    pub fn next_tail(&self, id: Id) -> Option<Reverse<Candidate>> {
        let Node { class, level, last_use, .. } = *self.node(id);
        let tails = &self.classes.0[usize::from(class)].tails[usize::from(level)];
        let &(last_use, next) = tails.range((Excluded((last_use, id)), Unbounded)).next()?;
        Some(Reverse((self.rank_of(class, level, last_use), next, true)))
    }

    /// Plans to evict the lowest ranks, and says how many. `is_busy` is asked about pages.
    pub fn plan(&mut self, choice: Choice, is_busy: impl Fn(u32) -> bool) -> usize {
        let Plan { mut victims, mut runs, mut candidates } = std::mem::take(&mut self.plan);
        self.first_tails(&choice, true).for_each(|tail| candidates.push(tail));
        let mut spare = self.admitted_blocks(&choice).saturating_sub(choice.protected);
        while victims.len() < choice.most
            && let Some(Reverse((_, id, is_listed))) = candidates.pop()
        {
            let Node { class, level, last_use, .. } = *self.node(id);
            if class != PURGED && (victims.len() >= choice.target || spare == 0) {
                break;
            }
            let room = if class == PURGED {
                choice.most
            } else {
                choice.most.min(choice.target).min(victims.len() + spare)
            };
            let (before, mut victim) = (victims.len(), id);
            // The blocks of one request mostly rank alike, and then go without being ranked.
            let exposed = loop {
                let Node { key, page, parent, .. } = *self.node(victim);
                if is_busy(page) {
                    break None;
                }
                victims.push(victim);
                self.prefetch_beyond(victim, parent);
                self.prefetch_places(key);
                let node = self.node_mut(parent);
                node.children -= 1;
                if !node.is_evictable() {
                    break None;
                }
                if victims.len() == room
                    || (node.class, node.level, node.last_use) != (class, level, last_use)
                {
                    break Some(parent);
                }
                victim = parent;
            };
            if victims.len() > before {
                runs.push(Run { length: victims.len() - before, is_listed });
            }
            if class != PURGED && victims.len() >= choice.target {
                break;
            }
            if is_listed && let Some(next) = self.next_tail(id) {
                candidates.push(next);
            }
            spare -= if class == PURGED { 0 } else { victims.len() - before };
            if let Some((id, node)) = exposed.map(|id| (id, self.node(id)))
                && (node.class == class || choice.admits(&self.classes.0[usize::from(node.class)]))
            {
                candidates.push(Reverse((self.rank(node), id, false)));
            }
        }
        candidates.clear();
        self.plan = Plan { victims, runs, candidates };
        self.plan.victims.len()
    }

    /// Plans to evict up to `most` of these unpinned blocks, which are a whole subtree with heads first.
    pub fn plan_subtree(&mut self, ids: &[Id], most: usize) -> usize {
        self.plan.victims.extend(ids.iter().rev().take(most));
        let run = |&id: &Id| Run { length: 1, is_listed: self.nodes[id as usize].is_evictable() };
        self.plan.runs.extend(self.plan.victims.iter().map(run));
        for &id in &self.plan.victims {
            let parent = self.nodes[id as usize].parent;
            self.nodes[parent as usize].children -= 1;
        }
        self.plan.victims.len()
    }

    #[inline]
    pub fn planned(&self) -> impl ExactSizeIterator<Item = Id> {
        self.plan.victims.iter().copied()
    }

    pub fn abandon_plan(&mut self) {
        self.plan.runs.clear();
        for id in self.plan.victims.drain(..) {
            let parent = self.nodes[id as usize].parent;
            self.nodes[parent as usize].children += 1;
        }
    }

    /// A block's page among these slots, or with none its own.
    pub fn page_in(&self, id: Id, index: Option<usize>) -> Option<u32> {
        Some(index.map_or(self.node(id).page, |index| self.slots[index].get(id).page))
            .filter(|&page| page != NO_PAGE)
    }

    pub fn departure(&self, tenant: Tenant, id: Id, index: Option<usize>) -> Option<Departed> {
        let (node, slots) = (self.node(id), index.map(|index| &self.slots[index]));
        let parent = Some(node.parent).filter(|&parent| !self.node(parent).is_root());
        Some(Departed {
            page: self.page_in(id, index)?,
            tenant,
            key: node.key,
            origin: self.origin(id),
            parent: parent.map(|parent| (self.node(parent).key, self.origin(parent))),
            space: slots.map(|slots| slots.space),
            priority: self.classes.0[usize::from(node.class)].marks.priority,
        })
    }

    /// The planned blocks that were not purged, heads first.
    pub fn departing(&self) -> impl Iterator<Item = Departed> {
        let mut previous: Option<(Id, Tenant)> = None;
        let live = self.plan.victims.iter().rev().filter(|&&id| self.node(id).class != PURGED);
        live.filter_map(move |&id| {
            let known =
                previous.filter(|(above, _)| *above == self.node(id).parent).map(|(_, tenant)| tenant);
            self.departure(previous.insert((id, known.unwrap_or_else(|| self.tenant(id)))).1, id, None)
        })
    }

    /// Routers know nothing of variants, so a key is removed with the last of them.
    #[inline(always)]
    fn announce_removal(&mut self, key: Key) {
        if self.journal.is_some() && (!self.has_variants || self.find(key).is_none()) {
            self.journal.iter_mut().for_each(|journal| journal.removed(key));
        }
    }

    /// Apart from its caller, so that the tables' addresses stay in registers.
    #[inline(never)]
    fn remove_run(&mut self, ids: &[Id], is_live: bool, pages: &mut [u32]) {
        for (&id, page) in ids.iter().zip(pages) {
            *page = self.node(id).page;
            self.owned.flip(*page);
            if is_live {
                self.hide(id);
            }
            self.recycle(id);
        }
    }

    /// Evicts what was planned. The policy learns only from evictions `for_room`.
    pub fn carry_out(&mut self, for_room: bool, freed: &mut Vec<u32>) {
        let (mut plan, mut bereft) = (std::mem::take(&mut self.plan), SmallVec::<[Id; 16]>::new());
        let before = freed.len();
        freed.resize(before + plan.victims.len(), NO_PAGE);
        let (mut rest, mut pages) = (&plan.victims[..], &mut freed[before..]);
        for &Run { length, is_listed } in &plan.runs {
            let ids = rest.split_off(..length).expect("the runs add up to the victims");
            let first = *self.node(ids[0]);
            if is_listed {
                self.classes.unlist(ids[0], &first);
            }
            // A loop of its own has no branch to mispredict, so its cache misses overlap.
            if for_room && first.class != PURGED {
                let keys = ids.iter().map(|&id| self.node(id).key);
                let keys = keys.inspect(|&key| self.prefetch_first_in_bucket(key)).map(|key| halves(key)[1]);
                self.learning.ranker().evict_alike(keys, first.usage(0), self.now, self.blocks);
            }
            self.classes.get(first.class).blocks -= length;
            // The others' parents go with them.
            self.unlink(ids[length - 1]);
            bereft.push(self.node(ids[length - 1]).parent);
            self.remove_run(ids, first.class != PURGED, pages.split_off_mut(..length).unwrap_or_default());
            if self.journal.is_some() && first.class != PURGED {
                ids.iter().for_each(|&id| self.announce_removal(self.node(id).key));
            }
        }
        self.blocks -= plan.victims.len();
        bereft.into_iter().for_each(|parent| self.settle(parent));
        plan.victims.clear();
        plan.runs.clear();
        self.plan = plan;
    }

    /// Hides a node and all behind it, pinned or not, and says how many lay behind it. Later evictions hand
    /// their pages back.
    pub fn purge(&mut self, top: Id) -> usize {
        let ids = self.subtree(top);
        for &id in ids.iter().rev() {
            self.hide(id);
            if self.node(id).is_root() {
                self.node_mut(id).class = PURGED;
                continue;
            }
            self.announce_removal(self.node(id).key);
            if self.is_hybrid() {
                self.drop_entry(id);
                if self.node(id).pins == 0 {
                    self.empty_paged_slots(id);
                }
            }
            let node = &mut self.nodes[id as usize];
            if node.is_evictable() {
                self.classes.unlist(id, node);
            }
            self.classes.reassign(node, PURGED);
            self.settle(id);
        }
        ids.len() - 1
    }
}
