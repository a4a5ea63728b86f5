//! Memory mappings.

use std::{ffi::c_void, fs::File, io, ops::Range, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// `MADV_COLLAPSE`, which libc names on glibc targets only.
const COLLAPSE: libc::c_int = 25;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    ReadWrite,
}

impl Access {
    fn protection(self) -> ProtFlags {
        if self == Self::Read { ProtFlags::READ } else { ProtFlags::READ | ProtFlags::WRITE }
    }
}

pub fn page_bytes() -> u64 {
    // rustix asks the kernel, and panics if that fails. libc has had the answer since the process began.
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// A range of addresses. A large one starts on a huge-page boundary, or huge pages could not back it.
pub struct Mapping {
    reserved: *mut c_void,
    reserved_len: usize,
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping is only an address range; whoever reads or writes it argues for that.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn reserve(len: usize, protection: ProtFlags) -> io::Result<Self> {
        Self::reserve_as(len, protection, MapFlags::PRIVATE)
    }

    fn reserve_as(len: usize, protection: ProtFlags, flags: MapFlags) -> io::Result<Self> {
        let align = if len >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 1 };
        let reserved_len = len + align - 1;
        // SAFETY: the kernel picks unused addresses.
        let reserved = unsafe { mm::mmap_anonymous(ptr::null_mut(), reserved_len, protection, flags) }?;
        let start = reserved.cast::<u8>().map_addr(|address| address.next_multiple_of(align));
        Ok(Self { reserved, reserved_len, start, len })
    }

    /// Zeroed private memory. Unlike the allocator, this reports a shortage without aborting.
    pub fn private(len: usize) -> io::Result<Self> {
        let mapping = Self::reserve(len, Access::ReadWrite.protection())?;
        if len >= HUGE_PAGE_BYTES {
            mapping.advise(0..len, Advice::LinuxHugepage);
        }
        Ok(mapping)
    }

    /// Zeroed private memory, which may be far more than the machine has if little of it is written.
    pub fn sparse(len: usize) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        let mapping = Self::reserve_as(len, Access::ReadWrite.protection(), flags)?;
        mapping.advise(0..len, Advice::LinuxNoHugepage);
        Ok(mapping)
    }

    pub fn whole(file: &File, len: u64, access: Access) -> io::Result<Self> {
        Self::joined(file, std::slice::from_ref(&(0..len)), access)
    }

    /// Page-aligned ranges of a file, side by side.
    pub fn joined(file: &File, ranges: &[Range<u64>], access: Access) -> io::Result<Self> {
        let len_of = |range: &Range<u64>| (range.end - range.start) as usize;
        let mapping = Self::reserve(ranges.iter().map(len_of).sum(), ProtFlags::empty())?;
        let mut next = mapping.start;
        for range in ranges {
            let flags = MapFlags::SHARED | MapFlags::FIXED;
            // SAFETY: the addresses lie in the reservation, which nothing uses yet.
            unsafe { mm::mmap(next.cast(), len_of(range), access.protection(), flags, file, range.start) }?;
            next = next.wrapping_add(len_of(range));
        }
        Ok(mapping)
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Advice changes speed alone, so a kernel that refuses it is not an error.
    fn advise(&self, range: Range<usize>, advice: Advice) {
        let len = range.end.min(self.len) - range.start;
        // SAFETY: the range lies in this mapping, and no advice that we give changes its contents.
        let _ = unsafe { mm::madvise(self.start.add(range.start).cast(), len, advice) };
    }

    /// Takes a range's page faults in one call. On tmpfs the pages become writable too.
    pub fn fault_in(&self, range: Range<usize>) {
        self.advise(range, Advice::LinuxPopulateRead);
    }

    /// Asks for the huge page at `offset` of a tmpfs file. Every process then maps it with one fault.
    pub fn make_huge(&self, offset: usize) {
        if offset + HUGE_PAGE_BYTES <= self.len {
            // The kernel collapses only a range that has a page already.
            self.fault_in(offset..offset + 1);
            // SAFETY: the range lies in this mapping, and collapsing keeps its contents.
            unsafe { libc::madvise(self.start.add(offset).cast(), HUGE_PAGE_BYTES, COLLAPSE) };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the reservation, and nothing borrowed from it is left.
        let _ = unsafe { mm::munmap(self.reserved, self.reserved_len) };
    }
}

/// Zeroed private bytes, of a size that an outsider may have chosen.
pub struct Buffer(Mapping);

impl Buffer {
    pub fn new(len: u64) -> crate::Result<Self> {
        let mapping = Mapping::private(len.min(isize::MAX as u64) as usize);
        mapping.map(Self).map_err(|cause| crate::Error::io(format_args!("allocate {len} bytes"), cause))
    }
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is private, readable and this value's own.
        unsafe { std::slice::from_raw_parts(self.0.start, self.0.len) }
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as `deref`, and it is writable.
        unsafe { std::slice::from_raw_parts_mut(self.0.start, self.0.len) }
    }
}
