//! Memory that the caller has registered.

use std::{
    fmt,
    fs::File,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;

use crate::{
    Error, Result,
    error::{ensure, error},
    sys::{self, cuda::Context, file::Stamp, map::Mapping, sync::RwLock},
};

/// Where a byte lies. Only the first two are addresses that the host can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Host { address: u64 },
    Pinned { address: u64 },
    Cuda { device: u32, address: u64 },
    File { descriptor: i32, offset: u64 },
}

pub(super) enum Backing {
    Host,
    Pinned,
    /// Views lend it as slices, so only one pool may lie over it.
    Owned {
        _memory: Mapping,
        is_taken: AtomicBool,
    },
    Cuda {
        device: u32,
        context: Arc<Context>,
    },
    File {
        descriptor: i32,
        file: File,
        stamp: Stamp,
    },
    /// Another process's, of this kind.
    Remote(Location),
}

impl Location {
    fn place(&mut self) -> &mut u64 {
        match self {
            Self::Host { address } | Self::Pinned { address } | Self::Cuda { address, .. } => address,
            Self::File { offset, .. } => offset,
        }
    }
}

/// A region counts as in use while a reference to it is held.
pub struct Region {
    /// Addresses, or offsets in a file.
    pub(super) addresses: Range<u64>,
    pub(super) backing: Backing,
}

fn span(start: u64, size: u64) -> Result<Range<u64>> {
    ensure!(size > 0, Invalid, "a region's size is 0");
    let end = start.checked_add(size).filter(|&end| end <= i64::MAX as u64);
    Ok(start..end.ok_or_else(|| error!(Invalid, "a region's size of {size} bytes overflows"))?)
}

impl Region {
    /// Zeroed host memory for one pool.
    pub fn allocate(size: usize) -> Result<Arc<Self>> {
        span(0, size as u64)?;
        let memory = Mapping::private(size).map_err(|cause| Error::io("allocate a region", cause))?;
        let addresses = span(memory.start().expose_provenance() as u64, size as u64)?;
        let backing = Backing::Owned { _memory: memory, is_taken: AtomicBool::new(false) };
        Ok(Arc::new(Self { addresses, backing }))
    }

    /// The caller's memory or file, from `start` on.
    ///
    /// # Safety
    /// Memory stays valid while the region lives. While a page is held, nothing but its holders writes
    /// it, and nothing else reads it if it is held for writing.
    pub unsafe fn borrow(start: Location, size: u64) -> Result<Arc<Self>> {
        let (addresses, backing) = match start {
            Location::Host { address } => (span(address, size)?, Backing::Host),
            Location::Pinned { address } => (span(address, size)?, Backing::Pinned),
            Location::Cuda { device, address } => {
                let addresses = span(address, size)?;
                let context = Context::of_memory(address, addresses.end - 1, device)?;
                (addresses, Backing::Cuda { device, context })
            }
            Location::File { descriptor, offset } => {
                let offsets = span(offset, size)?;
                let backing = Backing::file(descriptor, offsets.end)?;
                (offsets, backing)
            }
        };
        Ok(Arc::new(Self { addresses, backing }))
    }

    /// Another process's memory or file. A pool over it gives spans and descriptors, and moves no bytes.
    pub fn remote(mut start: Location, size: u64) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { addresses: span(*start.place(), size)?, backing: Backing::Remote(start) }))
    }

    pub(super) fn is_remote(&self) -> bool {
        matches!(self.backing, Backing::Remote(_))
    }

    pub fn size(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    pub(crate) fn is_on_host(&self) -> bool {
        matches!(self.backing, Backing::Host | Backing::Pinned | Backing::Owned { .. })
    }

    pub(crate) fn host_addresses(&self) -> Option<Range<usize>> {
        self.is_on_host().then_some(self.addresses.start as usize..self.addresses.end as usize)
    }

    /// The host address of `size` bytes at `offset`.
    pub(crate) fn locate(&self, offset: u64, size: u64) -> Result<usize> {
        ensure!(
            self.is_on_host(),
            Invalid,
            "a segment names CUDA, file or remote memory, which only pools do"
        );
        self.check_inside(offset, size).map(|()| (self.addresses.start + offset) as usize)
    }

    pub(super) fn check_inside(&self, offset: u64, size: u64) -> Result<()> {
        let len = self.size();
        let inside = offset.checked_add(size).is_some_and(|end| end <= len);
        ensure!(inside, Invalid, "{size} bytes at offset {offset} lie outside a region of {len} bytes");
        Ok(())
    }

    pub(super) fn location(&self, address: u64) -> Location {
        match self.backing {
            Backing::Host | Backing::Owned { .. } => Location::Host { address },
            Backing::Pinned => Location::Pinned { address },
            Backing::Cuda { device, .. } => Location::Cuda { device, address },
            Backing::File { descriptor, .. } => Location::File { descriptor, offset: address },
            Backing::Remote(mut location) => {
                *location.place() = address;
                location
            }
        }
    }

    /// Equal for regions whose addresses can be compared. The host and its devices share one space.
    pub(super) fn address_space(&self) -> Option<(u64, u64)> {
        match &self.backing {
            Backing::File { stamp, .. } => Some((stamp.device, stamp.inode)),
            Backing::Remote(Location::File { descriptor, .. }) => Some((u64::MAX, *descriptor as u64)),
            _ => None,
        }
    }
}

impl Backing {
    fn file(descriptor: i32, end: u64) -> Result<Self> {
        let examine = || -> std::io::Result<_> {
            let file = sys::file::duplicate(descriptor)?;
            Ok((Stamp::of(&file)?, file.metadata()?.is_file(), sys::file::appends(&file)?, file))
        };
        let (stamp, is_regular, appends, file) =
            examine().map_err(|cause| Error::io(format_args!("use descriptor {descriptor}"), cause))?;
        ensure!(is_regular, Invalid, "descriptor {descriptor} is not a regular file");
        ensure!(!appends, Invalid, "descriptor {descriptor} was opened with O_APPEND");
        ensure!(
            end <= stamp.size,
            Invalid,
            "the region ends at {end}, outside a file of {} bytes",
            stamp.size
        );
        ensure!(end <= sys::file::size_limit(), Limit, "the region ends at {end}, past RLIMIT_FSIZE");
        Ok(Self::File { descriptor, file, stamp })
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} bytes at {:?}", self.size(), self.location(self.addresses.start))
    }
}

#[derive(Default)]
pub struct Regions(RwLock<FxHashMap<u64, Arc<Region>>>);

fn unknown(id: u64) -> Error {
    error!(Stale, "region {id} is not registered with this store")
}

impl Regions {
    /// Ids are never reused, so a stale one cannot name another region.
    pub fn register(&self, region: Arc<Region>) -> u64 {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        self.0.write().insert(id, region);
        id
    }

    /// `release` runs when nothing uses the region, and may still refuse.
    pub fn unregister(&self, id: u64, release: impl FnOnce(&Region) -> Result<()>) -> Result<()> {
        let mut regions = self.0.write();
        let region = regions.get_mut(&id).ok_or_else(|| unknown(id))?;
        let busy =
            || error!(Busy, "region {id} is in use by a pool, or by an operation that has not retired");
        release(Arc::get_mut(region).ok_or_else(busy)?)?;
        regions.remove(&id);
        Ok(())
    }

    pub fn get(&self, id: u64) -> Result<Arc<Region>> {
        self.0.read().get(&id).cloned().ok_or_else(|| unknown(id))
    }
}
