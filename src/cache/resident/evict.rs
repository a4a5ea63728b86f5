//! Handing pages back: for room, by key, and after a purge.

use super::{Departed, PageList, Resident, journal::Journal, plan::Choice, tree::Tree};
use crate::{
    Result,
    key::{BlockName, Key, Selector, Tenant, Variant},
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
    /// Rounded up to whole blocks.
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
        Self { target_bytes, max_bytes, max_pages, classes, protected_bytes: 0, commit: Commit::Always }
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
    pub pages: PageList,
}

impl Resident {
    fn most(&self, request: &Evict) -> usize {
        request.max_pages.min((request.max_bytes / self.options.page_bytes) as usize)
    }

    /// Describes a plan, and abandons it unless it is to be carried out.
    fn judge(&self, tree: &mut Tree, blocks: usize, target: usize, commit: Commit) -> (Evicted, bool) {
        let goes_ahead = commit == Commit::Always || (commit == Commit::IfMet && blocks >= target);
        if !goes_ahead {
            tree.abandon_plan();
        }
        let outcome = if blocks >= target { EvictOutcome::Done } else { EvictOutcome::Short };
        (Evicted { outcome, blocks, bytes: self.bytes(blocks), pages: PageList::new() }, goes_ahead)
    }

    pub fn evict(&self, request: &Evict) -> Result<(Evicted, Vec<Departed>)> {
        let blocks = |bytes: u64| bytes.div_ceil(self.options.page_bytes) as usize;
        let choice = Choice {
            classes: request.classes,
            max_priority: i8::MAX,
            protected: blocks(request.protected_bytes),
            target: blocks(request.target_bytes),
            most: self.most(request),
        };
        self.with(|tree| {
            let planned = self.plan(tree, choice);
            let (mut evicted, goes_ahead) = self.judge(tree, planned, choice.target, request.commit);
            let departed = if goes_ahead { self.make_room(tree, &mut evicted.pages) } else { Vec::new() };
            Ok((evicted, departed))
        })
    }

    /// The target is the block and all that follow it. Of the request, only the maxima and `commit` count.
    pub fn evict_key(&self, key: Key, request: &Evict) -> Result<Evicted> {
        self.with(|tree| {
            let Some(top) = tree.find(key).filter(|&id| !tree.node(id).is_root()) else {
                return Ok(Evicted::default());
            };
            let ids = if tree.node(top).pins == 0 { tree.subtree(top) } else { Vec::new() };
            let is_copied = self
                .options
                .pool
                .iter()
                .any(|pool| ids.iter().map(|&id| tree.node(id).page).any(pool.held()));
            if ids.is_empty() || is_copied {
                return Ok(Evicted { outcome: EvictOutcome::Pinned, ..Evicted::default() });
            }
            let planned = tree.plan_subtree(&ids, self.most(request));
            let (mut evicted, goes_ahead) = self.judge(tree, planned, ids.len(), request.commit);
            if goes_ahead {
                tree.carry_out(false, &mut evicted.pages);
            }
            Ok(evicted)
        })
    }
}

impl Purgeable for Resident {
    /// It takes whole tenants, so a prefix that reaches into a block's key takes nothing.
    fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        let _no_offload = control.retry(|wait| self.offloading.try_write_for(wait))?;
        let matches = selector.matcher();
        let is_meant = |tenant| {
            let name = |fill| BlockName { tenant, identity: self.identity, key: Key([fill; 16]) };
            [0, 0xff].into_iter().all(|fill| matches(name(fill).group(Variant::Clean).as_name().as_bytes()))
        };
        self.with(|tree| {
            let mut roots = match selector.tenant {
                Some(tenant) => Vec::from_iter(tree.find(Key(tenant.0))),
                None => tree.roots(),
            };
            let known = roots.len();
            roots.retain(|&root| is_meant(Tenant(tree.node(root).key.0)));
            if selector.tenant.is_none() && roots.len() == known && known > 0 && tree.journal.is_some() {
                // A new journal says only "cleared", which stands for all that went before.
                tree.journal = None;
                let blocks = roots.iter().map(|&root| tree.purge(root) as u64).sum();
                tree.journal = Some(Journal::new());
                return Ok(blocks);
            }
            Ok(roots.iter().map(|&root| tree.purge(root) as u64).sum())
        })
    }
}
