//! A request's tokens, as keys.

use crate::{
    Result,
    error::{ensure, error},
    key::{Digest, Key, Scope, Tenant},
};

const MAX_TOKENS: usize = 1 << 26;

#[derive(Debug)]
pub struct Sequence {
    pub(super) identity: Digest,
    pub(super) tenant: Tenant,
    pub(super) n_tokens: usize,
    pub(super) keys: Vec<Key>,
}

impl Sequence {
    pub(super) fn new(
        identity: Digest,
        tokens: &[u32],
        scope: &Scope<'_>,
        block_tokens: usize,
    ) -> Result<Self> {
        let n_tokens = tokens.len();
        ensure!(
            n_tokens <= MAX_TOKENS,
            Limit,
            "the sequence has {n_tokens} tokens; the limit is {MAX_TOKENS}"
        );
        let tenant = Tenant::of(scope.salt)?;
        Ok(Self { identity, tenant, n_tokens, keys: scope.keys(&identity, tokens, block_tokens)? })
    }

    pub fn tenant(&self) -> Tenant {
        self.tenant
    }

    pub fn key(&self, block: usize) -> Result<Key> {
        let missing =
            || error!(Invalid, "block is {block}, and the sequence has {} whole blocks", self.keys.len());
        self.keys.get(block).copied().ok_or_else(missing)
    }
}
