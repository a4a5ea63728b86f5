//! A request's tokens and keys, how far its state has come, and the resident pages that it holds.

use std::sync::Arc;

use super::{Match, Model, SpaceStatus, Step, progress::Progress};
use crate::{
    Result,
    error::ensure,
    event::Route,
    key::{Chain, Key, Media, Provenance, Scope, Tenant},
    sys::sync::Mutex,
};

/// All that names a sequence's blocks. Forks and operations share it until one of them changes it.
#[derive(Clone, Debug)]
pub(super) struct Content {
    pub model: Arc<Model>,
    pub tenant: Tenant,
    pub chain: Chain,
    pub route: Option<Arc<Route>>,
}

pub struct Sequence {
    pub(super) content: Arc<Content>,
    /// Operations in flight share it.
    pub(super) progress: Arc<Mutex<Progress>>,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn route(scope: &Scope<'_>, chain: &Chain) -> Route {
    // Blocks of an adapter with no name must still not pass for the base model's.
    let is_unnamed = scope.adapter_name.is_empty() && !scope.adapters.is_empty();
    Route {
        adapter: if is_unnamed { hex(&chain.scope()[..8]) } else { scope.adapter_name.into() },
        salt: str::from_utf8(scope.salt).map_or_else(|_| hex(scope.salt), Into::into),
    }
}

impl Sequence {
    pub(super) fn new(model: Arc<Model>, tokens: &[u32], scope: &Scope<'_>) -> Result<Self> {
        let tenant = Tenant::of(scope.salt)?;
        let chain = Chain::new(&model.identity, tokens, scope, model.block_tokens)?;
        let route = Some(route(scope, &chain)).filter(|route| *route != Route::default()).map(Arc::new);
        let progress = Arc::new(Mutex::new(Progress::new(&model)));
        Ok(Self { content: Arc::new(Content { model, tenant, chain, route }), progress })
    }

    pub fn tenant(&self) -> Tenant {
        self.content.tenant
    }

    pub fn n_tokens(&self) -> usize {
        self.content.chain.tokens().len()
    }

    pub fn key(&self, block: usize) -> Result<Key> {
        self.content.chain.check_block(block).map(|()| self.content.chain.key(block))
    }

    /// Grows by a chunk of prefill or by decoded tokens. The media must lie within the new tokens.
    pub fn append(&mut self, tokens: &[u32], media: &[Media]) -> Result<()> {
        Arc::make_mut(&mut self.content).chain.append(tokens, media)
    }

    /// A sequence with the same tokens and state, which holds the same pages.
    pub fn fork(&self) -> Result<Self> {
        let progress = self.progress.lock().fork()?;
        Ok(Self { content: self.content.clone(), progress: Arc::new(Mutex::new(progress)) })
    }

    /// The same sequence, for work that outlives a call. It keeps the tokens as they are now.
    pub(crate) fn alias(&self) -> Self {
        Self { content: self.content.clone(), progress: self.progress.clone() }
    }

    #[inline]
    pub(super) fn note_acquire(&self, found: &Match, provenance: &Provenance) {
        if self.content.model.is_hybrid() || provenance.tainted_from().is_some() {
            self.progress.lock().note_acquire(found, provenance);
        }
    }

    pub(super) fn provenance_at(&self, n_tokens: usize) -> Provenance {
        let mut provenance =
            if n_tokens == 0 { Provenance::default() } else { self.progress.lock().provenance.clone() };
        provenance.trim(n_tokens);
        provenance
    }

    /// Refuses while a snapshot, restore, demote or promote runs on it.
    pub fn check_idle(&self) -> Result<()> {
        self.progress.lock().check_idle()
    }

    /// Says that the engine is computing on it. The next `advance` ends that.
    pub fn begin_step(&self) -> Result<()> {
        self.progress.lock().begin_step()
    }

    /// Notes a step that the engine has computed, in every space.
    pub fn advance(&self, step: &Step) -> Result<()> {
        let (end, length) = (step.tokens.end, self.n_tokens());
        ensure!(end <= length, Invalid, "the step ends at token {end}, and the sequence has only {length}");
        self.progress.lock().advance(&self.content.model, step)
    }

    /// Keeps the first `n_tokens` and their state, and lets go of the pages of blocks that are no longer whole.
    pub fn trim(&mut self, n_tokens: usize) -> Result<()> {
        let length = self.n_tokens();
        ensure!(n_tokens <= length, Invalid, "n_tokens is {n_tokens}, and the sequence has only {length}");
        self.progress.lock().rewind(&self.content.model, n_tokens)?;
        Arc::make_mut(&mut self.content).chain.trim(n_tokens);
        Ok(())
    }

    pub fn status(&self, space: u32) -> Result<SpaceStatus> {
        self.content.model.space(space)?;
        Ok(self.progress.lock().status(&self.content, space as usize))
    }

    /// For each leading block that is resident, its page in a space, or `NO_PAGE`. No eviction takes them
    /// while the sequence holds them.
    pub fn pages(&self, space: u32) -> Result<Vec<u32>> {
        self.content.model.space(space)?;
        self.progress.lock().hold.as_ref().map_or(Ok(Vec::new()), |hold| hold.pages(space as usize))
    }
}
