//! Views of held pages. The compiler keeps their rules, and this is what it accepts:
//!
//! ```
//! # use kvloft::memory::*;
//! # use kvloft::op::Control;
//! # fn f(mut pages: Pages<Writable>, other: Pages<ReadOnly>, copier: &Copier, control: &Control) {
//! let mut view = pages.view_mut(Extent::Layer(0)).unwrap();
//! view.slices_mut().unwrap().for_each(|slice| slice.fill(1));
//! pages.copy_from(&other, copier, control).unwrap();
//! let (one, two) = (pages.view(Extent::Block).unwrap(), pages.view(Extent::Layer(1)).unwrap());
//! assert!(one.size() >= two.size());
//! drop(pages);
//! # }
//! ```
//!
//! A view cannot outlive its handle:
//!
//! ```compile_fail,E0505
//! # use kvloft::memory::*;
//! # fn f(pages: Pages<ReadOnly>) {
//! let view = pages.view(Extent::Block).unwrap();
//! drop(pages);
//! view.size();
//! # }
//! ```
//!
//! Pages that are held for reading give no writable view:
//!
//! ```compile_fail,E0599
//! # use kvloft::memory::*;
//! # fn f(mut pages: Pages<ReadOnly>) {
//! pages.view_mut(Extent::Block);
//! # }
//! ```
//!
//! A writable view shuts out other views:
//!
//! ```compile_fail,E0502
//! # use kvloft::memory::*;
//! # fn f(mut pages: Pages<Writable>) {
//! let mut writable = pages.view_mut(Extent::Block).unwrap();
//! pages.view(Extent::Layer(0));
//! writable.slices_mut();
//! # }
//! ```
//!
//! It also shuts out a transfer:
//!
//! ```compile_fail,E0502
//! # use kvloft::memory::*;
//! # use kvloft::op::Control;
//! # fn f(mut pages: Pages<Writable>, mut other: Pages<Writable>, copier: &Copier, control: &Control) {
//! let mut writable = pages.view_mut(Extent::Block).unwrap();
//! other.copy_from(&pages, copier, control);
//! writable.slices_mut();
//! # }
//! ```
//!
//! A place in a file has no address:
//!
//! ```compile_fail,E0026
//! # use kvloft::memory::*;
//! # fn f(span: Span) {
//! if let Location::File { address, .. } = span.start {}
//! # }
//! ```

use std::{
    ops::Range,
    ptr::{slice_from_raw_parts_mut, with_exposed_provenance_mut},
};

use super::{
    Location, Pages, Region, Writable,
    layout::{Layout, Row},
};
use crate::{Result, error::ensure};

/// Listing this many takes about a second.
const MAX_SPANS: u64 = 1 << 27;

/// How much of each page a view shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Block,
    Layer(u32),
}

/// Bytes that lie side by side in one region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: Location,
    pub size: u64,
}

/// One extent of each held page, in the order of the pages.
#[derive(Clone)]
pub struct View<'a> {
    layout: &'a Layout,
    pages: &'a [u32],
    range: Range<u64>,
}

/// The only way to its pages while it lives.
pub struct ViewMut<'a>(View<'a>);

impl<Access> Pages<Access> {
    pub fn view(&self, extent: Extent) -> Result<View<'_>> {
        let layout = &self.pool.layout;
        let range = match extent {
            Extent::Block => 0..layout.page_bytes(),
            Extent::Layer(layer) => layout.layer(layer)?,
        };
        let runs = layout.runs(range.clone()) * self.numbers.len() as u64;
        ensure!(runs <= MAX_SPANS, Limit, "the view has {runs} runs; the limit is {MAX_SPANS}");
        Ok(View { layout, pages: &self.numbers, range })
    }
}

impl Pages<Writable> {
    pub fn view_mut(&mut self, extent: Extent) -> Result<ViewMut<'_>> {
        self.view(extent).map(ViewMut)
    }
}

impl<'a> View<'a> {
    pub fn size(&self) -> u64 {
        self.pages.len() as u64 * self.page_size()
    }

    pub(super) fn page_size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Runs that touch are one, unless they lie in different regions.
    pub(super) fn ranges(&self) -> impl Iterator<Item = (&'a Region, Range<u64>)> + use<'a> {
        let Self { layout, pages, range } = self.clone();
        // Nested adapters cost several times as much for each run.
        let (mut pages, mut rows) = (pages.iter(), layout.rows(0, 0..0));
        let (mut region, mut row) = (0, Row { count: 0, ..Row::single(0..0, 0) });
        std::iter::from_fn(move || {
            let mut merged: Option<(usize, Range<u64>)> = None;
            loop {
                if row.count == 0 {
                    match rows.next() {
                        Some(next) => (region, row) = next,
                        None => {
                            let Some(&page) = pages.next() else { break };
                            rows = layout.rows(page, range.clone());
                            continue;
                        }
                    }
                }
                match &mut merged {
                    None => merged = Some((region, row.address..row.address + row.run_bytes)),
                    Some((last, run)) if (*last, run.end) == (region, row.address) => {
                        run.end += row.run_bytes
                    }
                    Some(_) => break,
                }
                (row.count, row.address) = (row.count - 1, row.address.wrapping_add(row.stride));
            }
            merged.map(|(region, run)| (&*layout.regions[region], run))
        })
    }

    /// In stored order. A contiguous view has one.
    pub fn spans(&self) -> impl Iterator<Item = Span> + use<'a> {
        self.ranges().map(|(region, range)| region.span(range))
    }

    fn host_pieces(&self) -> Result<impl Iterator<Item = *mut [u8]> + use<'a>> {
        let is_on_host = self.ranges().all(|(region, _)| region.is_on_host());
        ensure!(is_on_host, Invalid, "the view is not host memory, so it has spans and no slices");
        Ok(self.ranges().map(|(_, Range { start, end })| {
            slice_from_raw_parts_mut(with_exposed_provenance_mut(start as usize), (end - start) as usize)
        }))
    }

    pub fn slices(&self) -> Result<impl Iterator<Item = &'a [u8]> + use<'a>> {
        // SAFETY: the pages are held, and their handle is borrowed, so nothing writes them for `'a`.
        Ok(self.host_pieces()?.map(|piece| unsafe { &*piece }))
    }
}

impl ViewMut<'_> {
    pub fn as_view(&self) -> View<'_> {
        self.0.clone()
    }

    pub fn slices_mut(&mut self) -> Result<impl Iterator<Item = &mut [u8]>> {
        // SAFETY: the pages are distinct and this view's alone, and no two runs of a pool overlap.
        Ok(self.0.host_pieces()?.map(|piece| unsafe { &mut *piece }))
    }
}

impl Region {
    pub(super) fn span(&self, range: Range<u64>) -> Span {
        Span { start: self.location(range.start), size: range.end - range.start }
    }
}
