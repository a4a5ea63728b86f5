//! Identities, scopes, block keys and object names. `docs/formats.md` gives the derivation.

mod encode;
mod identity;
mod name;
pub mod routing;
mod scope;

pub use identity::{Identity, IdentityDigest, Space, SpaceKind};
pub use name::{Name, Selector, Variant};
pub(crate) use name::{block_name, object_name};
pub use scope::{Adapter, Key, Media, Scope, Tenant};

/// A BLAKE3 hash.
pub type Digest = [u8; 32];
