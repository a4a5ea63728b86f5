//! Identities, scopes, block keys and object names. `docs/formats.md` gives the derivation.

mod chain;
mod encode;
mod identity;
mod name;
pub mod routing;
mod scope;

pub(crate) use chain::Chain;
pub use identity::{Identity, IdentityDigest, Space, SpaceKind};
pub(crate) use name::BlockName;
pub use name::{Name, NameBuf, Selector, Variant};
pub use scope::{Adapter, Key, Media, Scope, Tenant};

/// A BLAKE3 hash.
pub type Digest = [u8; 32];
