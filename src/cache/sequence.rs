//! A request's tokens and keys, and the resident pages that it holds.

use std::sync::Arc;

use parking_lot::Mutex;

use super::resident::{Hold, PageList};
use crate::{
    Result,
    error::ensure,
    event::Route,
    key::{Chain, Digest, Key, Media, Scope, Tenant},
};

/// All that names a sequence's blocks. Forks and operations share it until one of them changes it.
#[derive(Clone, Debug)]
pub(super) struct Content {
    pub identity: Digest,
    pub tenant: Tenant,
    pub chain: Chain,
    pub route: Option<Arc<Route>>,
}

pub struct Sequence {
    pub(super) content: Arc<Content>,
    pub(super) hold: Mutex<Option<Hold>>,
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
    pub(super) fn new(
        identity: Digest,
        tokens: &[u32],
        scope: &Scope<'_>,
        block_tokens: usize,
    ) -> Result<Self> {
        let (tenant, chain) = (Tenant::of(scope.salt)?, Chain::new(&identity, tokens, scope, block_tokens)?);
        let route = Some(route(scope, &chain)).filter(|route| *route != Route::default()).map(Arc::new);
        Ok(Self { content: Arc::new(Content { identity, tenant, chain, route }), hold: Mutex::default() })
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

    /// A sequence with the same tokens, which holds the same pages.
    pub fn fork(&self) -> Result<Self> {
        let hold = self.hold.lock().as_ref().map(Hold::share).transpose()?;
        Ok(Self { content: self.content.clone(), hold: Mutex::new(hold) })
    }

    /// A fork that holds no pages, for work that needs only the keys.
    pub(crate) fn keys_only(&self) -> Self {
        Self { content: self.content.clone(), hold: Mutex::default() }
    }

    /// Keeps the first `n_tokens`, and lets go of the pages of blocks that are no longer whole.
    pub fn trim(&mut self, n_tokens: usize) -> Result<()> {
        let length = self.n_tokens();
        ensure!(n_tokens <= length, Invalid, "n_tokens is {n_tokens}, and the sequence has only {length}");
        match n_tokens / self.content.chain.block_tokens() {
            0 => *self.hold.get_mut() = None,
            blocks => self.hold.get_mut().iter_mut().try_for_each(|hold| hold.shorten(blocks))?,
        }
        Arc::make_mut(&mut self.content).chain.trim(n_tokens);
        Ok(())
    }

    /// The resident pages of its leading blocks, which no eviction takes while it holds them.
    pub fn pages(&self) -> Result<PageList> {
        self.hold.lock().as_ref().map_or(Ok(PageList::new()), Hold::pages)
    }
}
