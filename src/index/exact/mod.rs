//! The exact index. Structure (`tree`, `shape`) is kept apart from ownership (`ledger`), which is what
//! makes it exact when a chain has holes.

mod dump;
mod holding;
mod id_table;
mod ledger;
mod settle;
mod shape;
mod slab;
mod tree;
mod writer;

pub(super) use dump::{dump, load};
pub(super) use tree::Tree;
pub(super) use writer::{State, Writer};
