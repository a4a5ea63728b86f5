//! Host memory that holds one object.

use std::{marker::PhantomData, ops::Range, ptr};

use super::{
    Runs,
    gather::{Direction, move_row, stream_row},
    layout::{Layout, Row},
};

/// Runs that are on average shorter than this are packed before they are checked or passed on.
const SHORT_RUN_BYTES: u64 = 2048;

/// Memory on loan for `'a`, in one piece or many.
#[derive(Debug)]
pub struct Segments<'a> {
    runs: Runs,
    /// In place of `runs`: a page of a pool, which may have too many to list.
    page: Option<(&'a Layout, u32)>,
    writable: bool,
    loan: PhantomData<&'a mut [u8]>,
}

impl Default for Segments<'_> {
    fn default() -> Self {
        Self { runs: Runs::default(), page: None, writable: true, loan: PhantomData }
    }
}

impl<'a> Segments<'a> {
    /// Safety: the layout is host memory, and the page is held for `'a`, for writing if `writable`.
    pub(super) unsafe fn of_page(layout: &'a Layout, page: u32, writable: bool) -> Self {
        Self { page: Some((layout, page)), writable, ..Self::default() }
    }

    pub fn push(&mut self, bytes: &'a [u8]) {
        self.writable = false;
        // SAFETY: the slice is borrowed for `'a`, and the list is now read-only.
        unsafe { self.push_raw(bytes.as_ptr().cast_mut(), bytes.len()) };
    }

    pub fn push_mut(&mut self, bytes: &'a mut [u8]) {
        // SAFETY: the slice is borrowed exclusively for `'a`.
        unsafe { self.push_raw(bytes.as_mut_ptr(), bytes.len()) };
    }

    /// Safety: the range stays valid for `'a`, and writable if the list becomes a destination.
    pub(crate) unsafe fn push_raw(&mut self, start: *mut u8, len: usize) {
        assert!(self.page.is_none());
        let start = start.expose_provenance() as u64;
        self.runs.push(start..start + len as u64);
    }

    pub fn len(&self) -> u64 {
        self.page.map_or(self.runs.len(), |(layout, _)| layout.page_bytes())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    fn rows(&self, range: Range<u64>) -> impl Iterator<Item = Row> {
        let mut listed = self.runs.pieces(range.clone());
        let mut strided = self.page.map(|(layout, page)| layout.rows(page, range));
        std::iter::from_fn(move || match &mut strided {
            Some(rows) => rows.next().map(|(_, row)| row),
            None => listed.next().map(|(piece, address)| Row::single(piece, address)),
        })
    }

    pub(super) fn has_short_runs(&self, range: Range<u64>) -> bool {
        let runs = match self.page {
            Some((layout, _)) => layout.runs(range.clone()),
            None => self.runs.ends_within(range.clone()),
        };
        runs > 2 + (range.end - range.start) / SHORT_RUN_BYTES
    }

    /// Safety: `packed` has room for the range, and is no part of this list.
    pub(super) unsafe fn gather(&self, range: Range<u64>, packed: *mut u8) {
        for row in self.rows(range.clone()) {
            // SAFETY: the row is on loan, and its bytes lie within `packed`.
            unsafe { move_row(row, packed.add((row.at - range.start) as usize), Direction::Gather) };
        }
    }

    /// Safety: as `gather`; the list is writable, and no other thread uses the range.
    pub(super) unsafe fn scatter(&self, range: Range<u64>, packed: *mut u8, streams: bool) {
        for row in self.rows(range.clone()) {
            // SAFETY: as in `gather`, and by this function's contract.
            unsafe {
                let packed = packed.add((row.at - range.start) as usize);
                if streams { stream_row(row, packed) } else { move_row(row, packed, Direction::Scatter) }
            }
        }
    }

    pub(super) fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, *mut [u8])> {
        self.rows(range).flat_map(Row::runs).map(|(piece, address)| {
            let start = ptr::with_exposed_provenance_mut(address as usize);
            (piece.clone(), ptr::slice_from_raw_parts_mut(start, (piece.end - piece.start) as usize))
        })
    }

    /// The memory, if it is all in one piece.
    fn contiguous(&self) -> Option<*mut [u8]> {
        self.pieces(0..self.len()).next().filter(|(piece, _)| piece.end == self.len()).map(|(_, bytes)| bytes)
    }

    pub(crate) fn addresses(&self) -> Option<Range<usize>> {
        self.contiguous().map(|bytes| bytes.addr()..bytes.addr() + bytes.len())
    }

    #[cfg(feature = "valkey")]
    pub(crate) fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: the memory is on loan to this list.
        self.contiguous().map(|bytes| unsafe { &*bytes })
    }

    #[cfg(feature = "valkey")]
    pub(crate) fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: the memory is on loan to this list, and writable.
        self.contiguous().filter(|_| self.writable).map(|bytes| unsafe { &mut *bytes })
    }

    pub(crate) fn zero(&mut self) {
        assert!(self.writable);
        for (_, piece) in self.pieces(0..self.len()) {
            // SAFETY: the piece is on loan to this list, and writable.
            unsafe { piece.cast::<u8>().write_bytes(0, piece.len()) };
        }
    }
}

impl<'a> From<&'a [u8]> for Segments<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        let mut segments = Self::default();
        segments.push(bytes);
        segments
    }
}

impl<'a> From<&'a mut [u8]> for Segments<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        let mut segments = Self::default();
        segments.push_mut(bytes);
        segments
    }
}
