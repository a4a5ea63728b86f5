//! How an engine describes where its pages lie.

use std::sync::Arc;

use super::Region;
use crate::{
    Result,
    error::{ensure, error},
};

/// What a plane's bytes hold, if the engine says. The numbers enter lossy exports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Element {
    #[default]
    Bytes = 0,
    F16 = 1,
    Bf16 = 2,
    F32 = 3,
}

impl Element {
    pub fn size(self) -> u64 {
        match self {
            Self::Bytes => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }
}

/// `count` places, `stride` bytes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub count: u64,
    pub stride: u64,
}

/// One layer's share of every page, or a part of it such as its keys.
///
/// A block is stored as its planes in order, and a plane as its runs in the order of its axes.
#[derive(Clone, Debug)]
pub struct Plane {
    pub region: Arc<Region>,
    /// Where page 0's first run lies in the region.
    pub offset: u64,
    pub page_stride: u64,
    /// Outermost first.
    pub axes: Vec<Axis>,
    pub run_bytes: u64,
    pub layer: u32,
    pub element: Element,
}

impl Plane {
    pub const MAX_AXES: usize = 4;
    pub const MAX_PER_POOL: usize = 2048;

    /// A plane whose share of a page is one run.
    pub fn new(region: &Arc<Region>, offset: u64, page_stride: u64, run_bytes: u64, layer: u32) -> Self {
        let (region, element) = (region.clone(), Element::Bytes);
        Self { region, offset, page_stride, axes: Vec::new(), run_bytes, layer, element }
    }

    pub(crate) fn check_count(count: usize) -> Result<()> {
        ensure!(count > 0, Invalid, "the pool has no planes");
        ensure!(count <= Self::MAX_PER_POOL, Limit, "the pool has {count} planes; the limit is 2048");
        Ok(())
    }

    pub(super) fn address(&self) -> u64 {
        self.region.addresses.start + self.offset
    }

    /// The axes, with the pages as one more.
    pub(super) fn lattice(&self, n_pages: u32) -> impl Iterator<Item = Axis> {
        [Axis { count: n_pages.into(), stride: self.page_stride }]
            .into_iter()
            .chain(self.axes.iter().copied())
    }

    /// From the first byte of the first page to the end of the last.
    pub(super) fn reach(&self, n_pages: u32) -> Option<u64> {
        self.lattice(n_pages).try_fold(self.run_bytes, |reach, axis| {
            reach.checked_add((axis.count - 1).checked_mul(axis.stride)?)
        })
    }

    /// Gives the plane's bytes in a page.
    pub(super) fn check(&self, n_pages: u32) -> Result<u64> {
        let axes = self.axes.len();
        ensure!(axes <= Self::MAX_AXES, Limit, "it has {axes} axes; the limit is {}", Self::MAX_AXES);
        ensure!(self.run_bytes > 0, Invalid, "run_bytes is 0");
        ensure!(self.axes.iter().all(|axis| axis.count > 0), Invalid, "an axis has a count of 0");
        let overflow = || error!(Invalid, "its counts and strides overflow");
        self.region.check_inside(self.offset, self.reach(n_pages).ok_or_else(overflow)?)?;
        let width = self.element.size();
        let strides =
            self.lattice(n_pages).filter(|axis| axis.count > 1).map(|axis| ("a stride", axis.stride));
        for (what, value) in
            [("its address", self.address()), ("run_bytes", self.run_bytes)].into_iter().chain(strides)
        {
            ensure!(
                value.is_multiple_of(width),
                Invalid,
                "{what}, {value}, is misaligned for elements of {width} bytes"
            );
        }
        self.axes
            .iter()
            .try_fold(self.run_bytes, |bytes, axis| bytes.checked_mul(axis.count))
            .ok_or_else(overflow)
    }
}

/// The common orders. A part is a layer's keys or values, or with MLA its one latent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// One tensor of `[page][layer][part]`.
    Contiguous,
    /// A tensor of `[page][part]` for each layer.
    LayerPagePart,
    /// A tensor of `[part][page]` for each layer.
    LayerPartPage,
}

/// A pool whose layers are all alike.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub order: Order,
    pub n_pages: u32,
    pub n_layers: u32,
    /// 2 for keys and values, and 1 for MLA.
    pub n_parts: u32,
    pub part_bytes: u64,
    pub element: Element,
    /// A power of two. Tensors start on a multiple of it, and pages are padded to one.
    pub alignment: u64,
}

impl Shape {
    /// Each tensor is a region and an offset in it.
    pub fn planes(&self, tensors: &[(Arc<Region>, u64)]) -> Result<Vec<Plane>> {
        let Self { order, n_pages, n_layers, n_parts, part_bytes, element, alignment } = *self;
        ensure!((1..=2).contains(&n_parts), Invalid, "n_parts is {n_parts}; it is 2, or 1 for MLA");
        ensure!(alignment.is_power_of_two(), Invalid, "alignment is {alignment}, which is no power of two");
        Plane::check_count(n_layers as usize * n_parts as usize)?;
        let (wanted, parts_per_page) = match order {
            Order::Contiguous => (1, n_layers * n_parts),
            Order::LayerPagePart => (n_layers, n_parts),
            Order::LayerPartPage => (n_layers, 1),
        };
        let given = tensors.len();
        ensure!(given == wanted as usize, Invalid, "there are {given} tensors, and this order has {wanted}");
        for (index, (region, offset)) in tensors.iter().enumerate() {
            let is_aligned = region.addresses.start.wrapping_add(*offset).is_multiple_of(alignment);
            ensure!(is_aligned, Invalid, "tensor {index} is misaligned for an alignment of {alignment}");
        }
        let plane = |index: u32| {
            let (layer, part) = (index / n_parts, u64::from(index % n_parts));
            let page_stride =
                part_bytes.checked_mul(parts_per_page.into())?.checked_next_multiple_of(alignment)?;
            let (tensor, within) = match order {
                Order::Contiguous => (0, u64::from(index) * part_bytes),
                Order::LayerPagePart => (layer, part * part_bytes),
                Order::LayerPartPage => (layer, page_stride.checked_mul(part * u64::from(n_pages))?),
            };
            let (region, offset) = &tensors[tensor as usize];
            Some(Plane {
                element,
                ..Plane::new(region, offset.checked_add(within)?, page_stride, part_bytes, layer)
            })
        };
        let planes: Option<_> = (0..n_layers * n_parts).map(plane).collect();
        planes.ok_or_else(|| error!(Invalid, "the shape's sizes overflow"))
    }
}
