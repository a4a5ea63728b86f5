//! Pools and views in NIXL's terms. kvloft does not link NIXL.

use super::{Location, Pool, Span, View, ViewMut};
use crate::{Result, error::ensure};

/// The values of `nixl_mem_t` that a region can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryType {
    Dram = 0,
    Vram = 1,
    File = 4,
}

/// For a file, `address` is the offset and `device` the descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub memory_type: MemoryType,
    pub address: u64,
    pub size: u64,
    pub device: u64,
}

impl From<Span> for Descriptor {
    fn from(Span { start, size }: Span) -> Self {
        let (memory_type, address, device) = match start {
            Location::Host { address } | Location::Pinned { address } => (MemoryType::Dram, address, 0),
            Location::Cuda { device, address } => (MemoryType::Vram, address, device.into()),
            Location::File { descriptor, offset } => (MemoryType::File, offset, descriptor as u64),
        };
        Self { memory_type, address, size, device }
    }
}

/// What to register for a pool. Every descriptor of its views lies inside one of these.
pub fn regions(pool: &Pool) -> impl Iterator<Item = Descriptor> {
    pool.layout.regions.iter().map(|region| region.span(region.addresses.clone()).into())
}

pub fn descriptors<'a>(view: &View<'a>) -> impl Iterator<Item = Descriptor> + use<'a> {
    view.spans().map(Descriptor::from)
}

/// Sources and destinations of equal sizes that together copy one view to the other.
pub fn pairs(from: &View<'_>, to: &mut ViewMut<'_>) -> Result<impl Iterator<Item = [Descriptor; 2]>> {
    let to = to.as_view();
    ensure!(
        (from.size(), from.page_size()) == (to.size(), to.page_size()),
        Mismatch,
        "the source has {} bytes in pages of {}, and the destination {} in pages of {}",
        from.size(),
        from.page_size(),
        to.size(),
        to.page_size()
    );
    let (mut sources, mut targets) = (descriptors(from), descriptors(&to));
    let mut rests = [None, None];
    Ok(std::iter::from_fn(move || {
        let both: [Descriptor; 2] =
            [rests[0].or_else(|| sources.next())?, rests[1].or_else(|| targets.next())?];
        let size = both[0].size.min(both[1].size);
        rests = both.map(|whole| {
            let rest = Descriptor { address: whole.address + size, size: whole.size - size, ..whole };
            (rest.size > 0).then_some(rest)
        });
        Some(both.map(|whole| Descriptor { size, ..whole }))
    }))
}
