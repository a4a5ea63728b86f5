//! A pool's planes, checked and merged: from a range of a stored block to where a page keeps it.

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::{Axis, Plane, Region, overlap};
use crate::{
    Result,
    error::{ensure, error},
};

const MAX_PAGE_BYTES: u64 = 1 << 32;

/// `count` runs, `stride` apart, that hold a block's bytes from `at` on.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub at: u64,
    pub address: u64,
    pub run_bytes: u64,
    pub count: u64,
    pub stride: u64,
}

impl Row {
    pub fn single(range: Range<u64>, address: u64) -> Self {
        Self { at: range.start, address, run_bytes: range.end - range.start, count: 1, stride: 0 }
    }

    pub fn len(self) -> u64 {
        self.run_bytes * self.count
    }

    /// Each run's range of the block, and its address.
    pub fn runs(self) -> impl Iterator<Item = (Range<u64>, u64)> {
        (0..self.count).map(move |index| {
            let start = self.at + index * self.run_bytes;
            (start..start + self.run_bytes, self.address + index * self.stride)
        })
    }
}

/// Planes that follow one another in the block and can be walked as one.
#[derive(Debug)]
struct Sheet {
    range: Range<u64>,
    region: usize,
    address: u64,
    page_stride: u64,
    /// Innermost first.
    axes: SmallVec<[Axis; Plane::MAX_AXES]>,
    run_bytes: u64,
}

impl Sheet {
    fn new(plane: &Plane, region: usize, range: Range<u64>) -> Self {
        let (mut axes, mut run_bytes) = (SmallVec::<[Axis; Plane::MAX_AXES]>::new(), plane.run_bytes);
        for &axis in plane.axes.iter().rev().filter(|axis| axis.count > 1) {
            match axes.last_mut() {
                None if axis.stride == run_bytes => run_bytes *= axis.count,
                Some(inner) if inner.count.checked_mul(inner.stride) == Some(axis.stride) => {
                    inner.count *= axis.count;
                }
                _ => axes.push(axis),
            }
        }
        Self { range, region, address: plane.address(), page_stride: plane.page_stride, axes, run_bytes }
    }

    /// Takes in the next sheet if it only lengthens this one's single run.
    fn absorb(&mut self, next: &Self) -> bool {
        let continues = self.axes.is_empty()
            && next.axes.is_empty()
            && (next.region, next.page_stride) == (self.region, self.page_stride)
            && next.address == self.address + self.run_bytes;
        if continues {
            (self.range.end, self.run_bytes) = (next.range.end, self.run_bytes + next.run_bytes);
        }
        continues
    }

    /// The longest row that begins a range.
    #[inline]
    fn row(&self, page: u32, range: Range<u64>) -> Row {
        let (at, left) = (range.start, range.end.min(self.range.end) - range.start);
        if self.axes.is_empty() {
            let address = self.address + u64::from(page) * self.page_stride + (at - self.range.start);
            return Row::single(at..at + left, address);
        }
        let (run, skipped) =
            ((at - self.range.start) / self.run_bytes, (at - self.range.start) % self.run_bytes);
        let (mut address, mut rest) = (self.address + u64::from(page) * self.page_stride + skipped, run);
        for axis in &self.axes {
            address += rest % axis.count * axis.stride;
            rest /= axis.count;
        }
        match self.axes.first() {
            Some(inner) if skipped == 0 && left >= self.run_bytes => {
                let count = (inner.count - run % inner.count).min(left / self.run_bytes);
                Row { at, address, run_bytes: self.run_bytes, count, stride: inner.stride }
            }
            _ => Row::single(at..at + left.min(self.run_bytes - skipped), address),
        }
    }
}

#[derive(Debug)]
pub struct Layout {
    /// Each once, in the order of first use.
    pub regions: Vec<Arc<Region>>,
    sheets: Vec<Sheet>,
    /// Where each layer ends in the block.
    pub layer_ends: Vec<u64>,
}

impl Layout {
    pub fn new(planes: &[Plane], n_pages: u32) -> Result<Self> {
        ensure!(n_pages > 0, Invalid, "n_pages is 0");
        Plane::check_count(planes.len())?;
        let mut layout = Self { regions: Vec::new(), sheets: Vec::new(), layer_ends: Vec::new() };
        for (index, plane) in planes.iter().enumerate() {
            layout.push(plane, n_pages).map_err(|error| error.within(format_args!("plane {index}")))?;
        }
        overlap::check(planes, n_pages).map(|()| layout)
    }

    fn push(&mut self, plane: &Plane, n_pages: u32) -> Result<()> {
        let start = self.page_bytes();
        let end = start.saturating_add(plane.check(n_pages)?);
        ensure!(
            end <= MAX_PAGE_BYTES,
            Limit,
            "it takes a page to {end} bytes; the limit is {MAX_PAGE_BYTES}"
        );
        let (layer, n_layers) = (plane.layer as usize, self.layer_ends.len());
        ensure!(
            layer == n_layers || layer + 1 == n_layers,
            Invalid,
            "its layer is {layer}; layers must come in order from 0, with no gap"
        );
        self.layer_ends.truncate(layer);
        self.layer_ends.push(end);

        let known = self.regions.iter().position(|region| Arc::ptr_eq(region, &plane.region));
        let region = known.unwrap_or_else(|| {
            self.regions.push(plane.region.clone());
            self.regions.len() - 1
        });
        let sheet = Sheet::new(plane, region, start..end);
        if !self.sheets.last_mut().is_some_and(|last| last.absorb(&sheet)) {
            self.sheets.push(sheet);
        }
        Ok(())
    }

    pub fn page_bytes(&self) -> u64 {
        self.layer_ends.last().copied().unwrap_or(0)
    }

    pub fn layer(&self, layer: u32) -> Result<Range<u64>> {
        let (index, ends) = (layer as usize, &self.layer_ends);
        let end = ends
            .get(index)
            .ok_or_else(|| error!(Invalid, "layer is {layer}, and the pool has {}", ends.len()))?;
        Ok(index.checked_sub(1).map_or(0, |before| ends[before])..*end)
    }

    fn sheets(&self, range: Range<u64>) -> impl Iterator<Item = &Sheet> {
        let first = self.sheets.partition_point(|sheet| sheet.range.end <= range.start);
        self.sheets[first..].iter().take_while(move |sheet| sheet.range.start < range.end)
    }

    /// At least as many as a page has in the range.
    pub fn runs(&self, range: Range<u64>) -> u64 {
        let runs = |sheet: &Sheet| {
            (sheet.range.end.min(range.end) - sheet.range.start.max(range.start)).div_ceil(sheet.run_bytes)
        };
        self.sheets(range.clone()).map(runs).sum()
    }

    /// The rows that hold a range of a page, in order, each with the index of its region.
    pub fn rows(&self, page: u32, mut range: Range<u64>) -> impl Iterator<Item = (usize, Row)> {
        let mut index = self.sheets.partition_point(|sheet| sheet.range.end <= range.start);
        std::iter::from_fn(move || {
            let sheet = self.sheets.get(index).filter(|_| !range.is_empty())?;
            let row = sheet.row(page, range.clone());
            range.start += row.len();
            index += usize::from(range.start == sheet.range.end);
            Some((sheet.region, row))
        })
    }
}
