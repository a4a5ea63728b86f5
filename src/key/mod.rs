//! Identities, scopes, block keys and object names. `docs/formats.md` gives the derivation.

mod chain;
mod encode;
mod identity;
mod name;
mod provenance;
pub mod routing;
mod scope;
mod space;

pub(crate) use chain::Chain;
pub use identity::{Identity, IdentityDigest};
pub(crate) use name::BlockName;
pub use name::{Name, NameBuf, Selector, Variant};
pub use provenance::Compute;
pub(crate) use provenance::{Origin, Provenance};
pub use scope::{Adapter, Key, Media, Scope, Tenant};
pub use space::{Space, SpaceKind};

/// A BLAKE3 hash.
pub type Digest = [u8; 32];
