//! Host memory that holds one object.

use std::{marker::PhantomData, ops::Range, ptr};

use super::Runs;

/// Memory on loan for `'a`, in one piece or many.
#[derive(Debug)]
pub struct Segments<'a> {
    runs: Runs,
    writable: bool,
    loan: PhantomData<&'a mut [u8]>,
}

impl Default for Segments<'_> {
    fn default() -> Self {
        Self { runs: Runs::default(), writable: true, loan: PhantomData }
    }
}

impl<'a> Segments<'a> {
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
        let start = start.expose_provenance() as u64;
        self.runs.push(start..start + len as u64);
    }

    pub fn len(&self) -> u64 {
        self.runs.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(super) fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, *mut [u8])> {
        self.runs.pieces(range).map(|(piece, address)| {
            let start = ptr::with_exposed_provenance_mut(address as usize);
            (piece.clone(), ptr::slice_from_raw_parts_mut(start, (piece.end - piece.start) as usize))
        })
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
