//! Registered regions, pools and their views, lists of segments, and the copy engine.

#[allow(unsafe_code)]
mod codec;
#[allow(unsafe_code)]
mod copy;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod gather;
#[allow(unsafe_code)]
mod kernel;
mod layers;
mod layout;
pub mod nixl;
mod overlap;
#[allow(unsafe_code)]
mod payload;
mod plane;
mod pool;
#[allow(unsafe_code)]
mod region;
mod runs;
#[allow(unsafe_code)]
mod segments;
#[allow(unsafe_code)]
mod stage;
#[allow(unsafe_code)]
mod transfer;
#[allow(unsafe_code)]
mod view;

pub use codec::Encoding;
pub use copy::Copier;
pub(crate) use copy::Source;
pub use layers::{Layers, Signals, await_event};
pub use payload::{Packing, State, StateSource, StateTarget};
pub use plane::{Axis, Element, Order, Plane, Shape};
pub use pool::{Pages, Pool, ReadOnly, Writable};
pub(crate) use region::Regions;
pub use region::{Location, Region};
pub(crate) use runs::Runs;
pub use segments::Segments;
pub(crate) use transfer::Mover;
pub use transfer::Prefix;
pub use view::{Extent, Span, View, ViewMut};

pub use crate::sys::cuda::{EngineEvent, EngineStream};
