//! An engine's KV memory in any physical order, with the place of each element worked out plainly.
//!
//! An order names the axes, outermost first: Layer, K or V, Block, token N, head Group, Head, Dimension.
//! Those before a `|` pick an allocation. A `/` gives the values an order of their own.

use std::{
    collections::BTreeMap,
    fs::File,
    os::{fd::AsRawFd, unix::fs::FileExt},
    sync::Arc,
};

use fastrand::Rng;
use kvloft::memory::{Axis, Element, Location, Plane, Pool, Region};

const AXES: &str = "LKBNGHD";
/// An index along each of `AXES`.
type Index = [u64; 7];

#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub counts: Index,
    pub element: Element,
    /// Each layer, and each part, has this many more dimensions than the one before.
    pub widening: [u64; 2],
}

impl Geometry {
    pub fn pages(&self) -> u32 {
        self.counts[2] as u32
    }

    fn counts_of(&self, layer: u64, part: u64) -> Index {
        let mut counts = self.counts;
        counts[6] += layer * self.widening[0] + part * self.widening[1];
        counts
    }

    fn parts(&self) -> impl Iterator<Item = (u64, u64)> {
        (0..self.counts[0]).flat_map(|layer| (0..self.counts[1]).map(move |part| (layer, part)))
    }

    /// Of each plane in a page.
    pub fn plane_bytes(&self) -> impl Iterator<Item = usize> {
        let elements = |(layer, part)| self.counts_of(layer, part)[3..].iter().product::<u64>();
        self.parts().map(move |part| (elements(part) * self.element.size()) as usize)
    }

    /// A page's elements in stored order.
    fn elements(&self, page: u32) -> impl Iterator<Item = Index> {
        self.parts().flat_map(move |(layer, part)| {
            let [.., n, g, h, d] = self.counts_of(layer, part);
            (0..n * g * h * d).map(move |at| {
                [layer, part, page.into(), at / (g * h * d), at / (h * d) % g, at / d % h, at % d]
            })
        })
    }
}

/// Where one layer's keys or values lie.
struct Part {
    allocation: usize,
    strides: Index,
}

enum Memory {
    Host(Vec<u8>),
    File(File),
}

pub struct Engine {
    pub pool: Arc<Pool>,
    geometry: Geometry,
    parts: BTreeMap<(u64, u64), Part>,
    allocations: Vec<Memory>,
}

/// Every allocation's bytes.
pub type Image = Vec<Vec<u8>>;

impl Engine {
    /// Random bytes, with some axes padded. About `in_files` of the allocations are files.
    pub fn new(order: &str, geometry: Geometry, in_files: f64, rng: &mut Rng) -> Self {
        let (outer, inner) = order.split_once('|').unwrap_or(("", order));
        let (width, padding) = (geometry.element.size(), [(); 7].map(|()| rng.u64(..12).saturating_sub(9)));
        let (mut parts, mut allocations, mut planes) = (BTreeMap::new(), Vec::new(), Vec::new());
        let mut regions = BTreeMap::new();
        for (layer, part) in geometry.parts() {
            let (counts, mut strides, mut size) = (geometry.counts_of(layer, part), [0; 7], width);
            for letter in inner.split('/').cycle().nth(part as usize).unwrap().chars().rev() {
                let axis = AXES.find(letter).unwrap();
                strides[axis] = size;
                size = size * counts[axis] + padding[axis] * width;
            }
            let key = (outer.contains('L').then_some(layer), outer.contains('K').then_some(part));
            let (allocation, region) = regions.entry(key).or_insert_with(|| {
                let (memory, region) = Memory::new(size, rng.f64() < in_files, rng);
                allocations.push(memory);
                (allocations.len() - 1, region)
            });
            planes.push(Plane {
                axes: (3..7).map(|axis| Axis { count: counts[axis], stride: strides[axis] }).collect(),
                element: geometry.element,
                ..Plane::new(region, layer * strides[0] + part * strides[1], strides[2], width, layer as u32)
            });
            parts.insert((layer, part), Part { allocation: *allocation, strides });
        }
        let pool = Pool::new(planes, geometry.pages()).unwrap_or_else(|error| panic!("{order}: {error}"));
        Self { pool, geometry, parts, allocations }
    }

    pub fn image(&self) -> Image {
        let read = |memory: &Memory| match memory {
            Memory::Host(bytes) => bytes.clone(),
            Memory::File(file) => {
                let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
                file.read_exact_at(&mut bytes, 0).map(|()| bytes).unwrap()
            }
        };
        self.allocations.iter().map(read).collect()
    }

    /// The allocation and offset of each byte of a page, in stored order.
    fn places(&self, page: u32) -> impl Iterator<Item = (usize, usize)> {
        self.geometry.elements(page).flat_map(|index| {
            let part = &self.parts[&(index[0], index[1])];
            let offset: u64 = index.iter().zip(part.strides).map(|(at, stride)| at * stride).sum();
            (offset..offset + self.geometry.element.size()).map(|offset| (part.allocation, offset as usize))
        })
    }

    pub fn blocks(&self, pages: &[u32]) -> Vec<u8> {
        let image = self.image();
        pages
            .iter()
            .flat_map(|&page| self.places(page))
            .map(|(allocation, at)| image[allocation][at])
            .collect()
    }

    /// What the memory should be once these pages hold these blocks, with nothing else changed.
    pub fn image_with(&self, pages: &[u32], blocks: &[u8]) -> Image {
        let mut image = self.image();
        for ((allocation, at), &byte) in pages.iter().flat_map(|&page| self.places(page)).zip(blocks) {
            image[allocation][at] = byte;
        }
        image
    }

    pub fn shuffled_pages(&self, count: usize, rng: &mut Rng) -> Vec<u32> {
        let mut pages: Vec<_> = (0..self.geometry.pages()).collect();
        rng.shuffle(&mut pages);
        pages[..count].to_vec()
    }
}

impl Memory {
    fn new(size: u64, in_file: bool, rng: &mut Rng) -> (Self, Arc<Region>) {
        let mut bytes = vec![0; size as usize];
        rng.fill(&mut bytes);
        let (start, memory) = if in_file {
            let file = tempfile::tempfile_in("/dev/shm").unwrap();
            file.write_all_at(&bytes, 0).unwrap();
            (Location::File { descriptor: file.as_raw_fd(), offset: 0 }, Self::File(file))
        } else {
            (Location::Host { address: bytes.as_mut_ptr().expose_provenance() as u64 }, Self::Host(bytes))
        };
        // SAFETY: the engine keeps the memory for longer than its pool, and reads it only between transfers.
        (memory, unsafe { Region::borrow(start, size) }.unwrap())
    }
}
