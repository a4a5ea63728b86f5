//! Handing pages back: for room, by key, and after a purge.

use super::{
    Departed, Offload, Resident, classes::PURGED, condemn::Verdict, journal::Journal, plan::Choice,
    tree::Tree,
};
use crate::{
    Result,
    cache::observe::Leaving,
    key::{BlockName, Key, Selector, SpaceKind, Tenant, Variant},
    op::Control,
    store::Purgeable,
};

/// Whether an eviction is carried out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Commit {
    /// As far as it can be.
    #[default]
    Always,
    /// Only if it meets its target.
    IfMet,
    /// It only says what would happen.
    Never,
}

#[derive(Clone, Copy, Debug)]
pub struct Evict {
    /// Whose pages are wanted, counted and handed back.
    pub space: u32,
    /// Rounded up to whole blocks, and in a hybrid model to whole entries.
    pub target_bytes: u64,
    /// Never passed.
    pub max_bytes: u64,
    pub max_pages: usize,
    /// It takes the blocks that have any of these classes.
    pub classes: u64,
    /// This much of those classes stays resident.
    pub protected_bytes: u64,
    pub commit: Commit,
}

impl Evict {
    pub fn bytes(target_bytes: u64) -> Self {
        let (max_bytes, max_pages, classes) = (u64::MAX, usize::MAX, u64::MAX);
        let (space, protected_bytes, commit) = Default::default();
        Self { space, target_bytes, max_bytes, max_pages, classes, protected_bytes, commit }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EvictOutcome {
    Done,
    /// The target cannot be met within the limits.
    Short,
    /// The key is not there.
    #[default]
    Missing,
    /// The key's block, or one behind it, is in use.
    Pinned,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Evicted {
    pub outcome: EvictOutcome,
    /// What was freed, or what could be if the eviction was not carried out.
    pub blocks: usize,
    pub bytes: u64,
    /// These are the engine's again.
    pub pages: Vec<u32>,
}

impl Commit {
    fn goes_ahead(self, is_met: bool) -> bool {
        self == Self::Always || (self == Self::IfMet && is_met)
    }
}

/// A request in pages of its space.
struct Order {
    space: usize,
    /// Of the tree's slots, or `None` for the blocks' own pages.
    index: Option<usize>,
    choice: Choice,
    /// The most that can be handed back.
    room: usize,
}

impl Resident {
    fn order(&self, request: &Evict) -> Result<Order> {
        let space = request.space as usize;
        let (index, page_bytes) = (self.slots_of(space)?, self.page_set(space)?.page_bytes);
        let choice = Choice {
            classes: request.classes,
            max_priority: i8::MAX,
            protected: request.protected_bytes.div_ceil(page_bytes) as usize,
            target: request.target_bytes.div_ceil(page_bytes) as usize,
            most: (request.max_bytes / page_bytes) as usize,
        };
        Ok(Order { space, index, choice, room: choice.most.min(request.max_pages) })
    }

    #[inline(always)]
    fn evicted(&self, order: &Order, blocks: usize, is_met: bool, pages: Vec<u32>) -> Evicted {
        let outcome = if is_met { EvictOutcome::Done } else { EvictOutcome::Short };
        Evicted { outcome, blocks, bytes: blocks as u64 * self.options.pages[order.space].page_bytes, pages }
    }

    /// Carries out a plan, and adds the blocks that must be written back.
    pub(super) fn make_room(&self, tree: &mut Tree, freed: &mut Vec<u32>, departed: &mut Vec<Departed>) {
        if self.options.offload == Offload::WriteBack {
            departed.extend(tree.departing());
        }
        tree.carry_out(true, freed);
    }

    pub(super) fn execute(&self, tree: &mut Tree, verdict: Verdict, departed: &mut Vec<Departed>) {
        if self.options.offload == Offload::WriteBack {
            departed.extend(tree.condemned(&verdict));
        }
        tree.execute(verdict);
    }

    /// Hands back the pages of a space that hold nothing any more.
    fn hand_back(&self, tree: &mut Tree, order: &Order, is_busy: impl Fn(u32) -> bool, freed: &mut Vec<u32>) {
        let purged_only = Choice { target: 0, ..order.choice };
        if self.model.spine.is_none() {
            tree.plan(Choice { most: usize::MAX, ..purged_only }, |_| false);
            tree.carry_out(false, &mut Vec::new());
        }
        tree.owned_in(order.index).hand_back(order.room, &is_busy, freed);
        if order.index.is_none() {
            tree.plan(Choice { most: order.room - freed.len(), ..purged_only }, is_busy);
            tree.carry_out(false, freed);
        }
    }

    #[inline(always)]
    pub fn evict(&self, request: &Evict) -> Result<(Evicted, Vec<Departed>)> {
        let (order, mut pages, mut departed) = (self.order(request)?, Vec::new(), Vec::new());
        let Order { index, choice, room, .. } = order;
        let mut blocks = 0;
        self.with(|tree| {
            self.tell_of_demand(tree, (request, index), None);
            let is_busy = self.busy(Some(order.space));
            let loose = if index.is_none() { tree.owned.waiting(room, &is_busy) } else { 0 };
            let rest =
                Choice { target: choice.target.saturating_sub(loose), most: choice.most - loose, ..choice };
            if tree.is_hybrid() {
                let (waiting, verdict) = tree.verdict_on(rest, index, room - loose, &is_busy);
                blocks = room.min(loose + waiting + verdict.gain);
                if request.commit.goes_ahead(blocks >= choice.target) {
                    self.tell_of_verdict(tree, &verdict, Leaving::ForRoom);
                    self.execute(tree, verdict, &mut departed);
                    self.hand_back(tree, &order, &is_busy, &mut pages);
                    blocks = pages.len();
                }
                return Ok(());
            }
            blocks = loose + tree.plan(Choice { most: room - loose, ..rest }, &is_busy);
            if request.commit.goes_ahead(blocks >= choice.target) {
                tree.owned.hand_back(loose, &is_busy, &mut pages);
                self.tell_of_plan(tree, Leaving::ForRoom);
                self.make_room(tree, &mut pages, &mut departed);
            }
            tree.abandon_plan();
            Ok(())
        })?;
        Ok((self.evicted(&order, blocks, blocks >= choice.target, pages), departed))
    }

    /// The target is every variant of the block, and all that follow them. Of the request, only the space,
    /// the maxima and `commit` count.
    pub fn evict_key(&self, key: Key, request: &Evict) -> Result<Evicted> {
        let (order, mut pages) = (self.order(request)?, Vec::new());
        self.with(|tree| {
            self.tell_of_demand(tree, (request, order.index), Some(key));
            let tops: Vec<_> = tree.variants(key).filter(|&id| !tree.node(id).is_root()).collect();
            if tops.is_empty() {
                return Ok(Evicted::default());
            }
            let pinned = Evicted { outcome: EvictOutcome::Pinned, ..Evicted::default() };
            if tops.iter().any(|&top| tree.node(top).pins > 0) {
                return Ok(pinned);
            }
            let ids: Vec<_> = tops.iter().flat_map(|&top| tree.subtree(top)).collect();
            let is_busy = self.busy(Some(order.space));
            let own: Vec<_> = ids.iter().filter_map(|&id| tree.page_in(id, order.index)).collect();
            if own.iter().any(|&page| is_busy(page)) {
                return Ok(pinned);
            }
            if tree.is_hybrid() {
                // A part of it would be half of an entry.
                let is_met = own.len() <= order.choice.most;
                if !is_met || request.commit == Commit::Never {
                    return Ok(self.evicted(&order, if is_met { own.len() } else { 0 }, is_met, pages));
                }
                self.tell_of(tree, ids.iter().rev().copied(), Leaving::Asked);
                for top in tops {
                    if tree.node(top).class != PURGED {
                        tree.bury_with_heads(top);
                    }
                }
                self.hand_back(tree, &order, &is_busy, &mut pages);
                return Ok(self.evicted(&order, pages.len(), true, pages));
            }
            let blocks = tree.plan_subtree(&ids, order.room);
            if request.commit.goes_ahead(blocks == ids.len()) {
                self.tell_of_plan(tree, Leaving::Asked);
                tree.carry_out(false, &mut pages);
            }
            tree.abandon_plan();
            Ok(self.evicted(&order, blocks, blocks == ids.len(), pages))
        })
    }
}

impl Purgeable for Resident {
    /// It takes whole tenants, so a prefix that reaches into a block's key takes nothing.
    fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        let _no_offload = control.retry(|wait| self.offloading.try_write_for(wait))?;
        let matches = selector.matcher();
        let is_meant = |tenant| {
            let name =
                |fill| BlockName { tenant, identity: (&self.model.identity).into(), key: Key([fill; 16]) };
            [0, 0xff]
                .into_iter()
                .all(|fill| matches(name(fill).group(SpaceKind::Paged, Variant::Clean).as_name().as_bytes()))
        };
        self.with(|tree| {
            let mut roots = match selector.tenant {
                Some(tenant) => Vec::from_iter(tree.find(Key(tenant.0))),
                None => tree.roots(),
            };
            let known = roots.len();
            roots.retain(|&root| is_meant(Tenant(tree.node(root).key.0)));
            self.tell_of_purge(tree, &roots);
            if selector.tenant.is_none() && roots.len() == known && known > 0 && tree.journal.is_some() {
                // A new journal says only "cleared", which stands for all that went before.
                tree.journal = None;
                let blocks = roots.iter().map(|&root| tree.purge(root) as u64).sum();
                tree.journal = Some(Journal::new());
                return Ok(blocks);
            }
            Ok(roots.iter().map(|&root| tree.purge(root) as u64).sum())
        })
        .inspect(|&count| self.model.observer.purged(count))
    }
}
