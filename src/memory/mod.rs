//! Registered regions, lists of segments, and the copy engine.

#[allow(unsafe_code)]
mod copy;
#[allow(unsafe_code)]
mod kernel;
mod region;
mod runs;
#[allow(unsafe_code)]
mod segments;

pub(crate) use copy::Copier;
pub(crate) use region::{Region, Regions};
pub(crate) use runs::Runs;
pub use segments::Segments;
