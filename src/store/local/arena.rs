//! Payloads. In memory they are mapped. On a disk they go through reads and writes, because an IO
//! error under a mapping would be a SIGBUS.

use std::{
    fs::File,
    io,
    ops::Range,
    slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    pages::Extent,
    spares::{Lent, Spares},
};
use crate::{
    Error, Result,
    memory::{Copier, Runs, Segments, Source},
    op::Control,
    sys::map::{self, Access, HUGE_PAGE_BYTES, Mapping},
};

/// A process may have only so many mappings, so an object in more pieces than this is copied.
const MAX_JOINED_EXTENTS: usize = 256;

struct Mapped {
    readable: Mapping,
    writable: Mapping,
    /// A bit for each huge page's worth of `writable` that this process has faulted in.
    warm: Box<[AtomicU64]>,
}

pub struct Arena {
    file: File,
    mapped: Option<Mapped>,
    spares: Arc<Spares>,
    pub copier: Arc<Copier>,
}

/// Where an object lies.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub extents: &'a [Extent],
    pub size: u64,
}

impl Place<'_> {
    /// Ranges of the arena, without the last page's padding.
    fn ranges(self) -> impl Iterator<Item = Range<u64>> {
        let mut left = self.size;
        self.extents.iter().map(move |extent| {
            let bytes = extent.bytes();
            let len = left.min(bytes.end - bytes.start);
            left -= len;
            bytes.start..bytes.start + len
        })
    }

    fn runs(self) -> Runs {
        let mut runs = Runs::default();
        self.ranges().for_each(|range| runs.push(range));
        runs
    }

    fn segments(self, mapping: &Mapping) -> Segments<'_> {
        let mut segments = Segments::default();
        for range in self.ranges() {
            assert!(range.end <= mapping.len() as u64);
            // SAFETY: the range lies in the mapping, and only the writable one becomes a destination.
            unsafe {
                segments
                    .push_raw(mapping.start().add(range.start as usize), (range.end - range.start) as usize)
            };
        }
        segments
    }
}

/// An object as one range of addresses. Its owner keeps the arena open and the object pinned.
pub struct Window {
    start: *mut u8,
    len: usize,
    /// The bytes are a private copy, not the arena's own.
    pub is_copy: bool,
    _joined: Option<Mapping>,
    _copy: Option<Lent>,
}

// SAFETY: a window is a slice of bytes that is not tied to a thread.
unsafe impl Send for Window {}
// SAFETY: as above; writing needs `&mut`.
unsafe impl Sync for Window {}

impl Window {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped, and the pin keeps other writers off it.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }

    /// For a copy, or a window opened for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as `bytes`; nobody else uses a private copy or a reservation's pages.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Arena {
    pub fn open(file: File, len: u64, in_memory: bool, copier: Arc<Copier>) -> Result<Self> {
        let map = || -> io::Result<Mapped> {
            Ok(Mapped {
                readable: Mapping::whole(&file, len, Access::Read)?,
                writable: Mapping::whole(&file, len, Access::ReadWrite)?,
                warm: (0..len.div_ceil(64 * HUGE_PAGE_BYTES as u64)).map(|_| AtomicU64::new(0)).collect(),
            })
        };
        let mapped = in_memory.then(map).transpose().map_err(|cause| Error::io("map the arena", cause))?;
        Ok(Self { file, mapped, spares: Arc::default(), copier })
    }

    pub fn is_in_memory(&self) -> bool {
        self.mapped.is_some()
    }

    /// Gives the checksum of what was written.
    pub fn write(&self, from: &Segments<'_>, to: Place<'_>, control: &Control) -> Result<u64> {
        match &self.mapped {
            Some(mapped) => self.copier.copy(from, &mut to.segments(mapped.warmed(to)), control),
            None => self.copier.write_file(from, &self.file, &to.runs(), control),
        }
    }

    /// Gives the checksum of what was read.
    pub fn read(&self, from: Place<'_>, to: &mut Segments<'_>, control: &Control) -> Result<u64> {
        match &self.mapped {
            Some(mapped) => self.copier.copy(&from.segments(&mapped.readable), to, control),
            None => self.copier.read_file(&self.file, &from.runs(), to, control),
        }
    }

    pub fn source(&self, place: Place<'_>) -> Source<'_> {
        match &self.mapped {
            Some(mapped) => Source::Memory(place.segments(&mapped.readable)),
            None => Source::File(&self.file, place.runs()),
        }
    }

    pub fn checksum(&self, place: Place<'_>, control: &Control) -> Result<u64> {
        match &self.mapped {
            Some(mapped) => self.copier.checksum(&place.segments(&mapped.readable), control),
            None => self.copier.checksum_file(&self.file, &place.runs(), control),
        }
    }

    /// The object's own pages if they can be seen side by side, or else room for a copy.
    pub fn window(&self, place: Place<'_>, access: Access) -> Result<Window> {
        let len = place.size as usize;
        let failed = |cause| Error::io(format_args!("map {len} bytes"), cause);
        let at = |start| Window { start, len, is_copy: false, _joined: None, _copy: None };
        let is_aligned = |extent: &Extent| {
            [extent.bytes().start, extent.bytes().end].map(|at| at % map::page_bytes()) == [0; 2]
        };
        match (&self.mapped, place.extents) {
            (Some(mapped), [extent]) => {
                let mapping = if access == Access::Read { &mapped.readable } else { mapped.warmed(place) };
                Ok(at(mapping.start().wrapping_add(extent.bytes().start as usize)))
            }
            (Some(_), extents) if extents.len() <= MAX_JOINED_EXTENTS && extents.iter().all(is_aligned) => {
                let ranges: Vec<_> = extents.iter().map(|extent| extent.bytes()).collect();
                let joined = Mapping::joined(&self.file, &ranges, access).map_err(failed)?;
                joined.fault_in(0..len);
                let window = at(joined.start());
                Ok(Window { _joined: Some(joined), ..window })
            }
            _ => {
                let copy = self.spares.lend(len).map_err(failed)?;
                let window = at(copy.start());
                Ok(Window { is_copy: true, _copy: Some(copy), ..window })
            }
        }
    }
}

impl Mapped {
    /// Where the kernel gave no huge pages, a write would take a fault for every page.
    fn warmed(&self, place: Place<'_>) -> &Mapping {
        for range in place.ranges() {
            for chunk in
                range.start as usize / HUGE_PAGE_BYTES..(range.end as usize).div_ceil(HUGE_PAGE_BYTES)
            {
                let (word, bit) = (&self.warm[chunk / 64], 1 << (chunk % 64));
                if word.load(Relaxed) & bit == 0 {
                    word.fetch_or(bit, Relaxed);
                    self.writable.fault_in(chunk * HUGE_PAGE_BYTES..(chunk + 1) * HUGE_PAGE_BYTES);
                }
            }
        }
        &self.writable
    }
}
