//! Descriptors for NIXL.

use super::{
    args::{Listing, output},
    handle,
    pool::kvloft_pool,
    status::{boundary, kvloft_status},
    view::kvloft_view,
};
use crate::{
    Result,
    error::{ensure, error},
    memory::nixl::{self, Descriptor, MemoryType},
};

/// ---- NIXL's types of memory, for `kvloft_nixl_*`
///
/// The `nixl_mem_t` of host and pinned memory.
pub const KVLOFT_NIXL_DRAM: u32 = 0;
pub const KVLOFT_NIXL_VRAM: u32 = 1;
pub const KVLOFT_NIXL_FILE: u32 = 4;

fn memory_type(nixl_type: u32) -> Result<MemoryType> {
    match nixl_type {
        KVLOFT_NIXL_DRAM => Ok(MemoryType::Dram),
        KVLOFT_NIXL_VRAM => Ok(MemoryType::Vram),
        KVLOFT_NIXL_FILE => Ok(MemoryType::File),
        other => Err(error!(Invalid, "{other} is an unknown storage type; a pool has DRAM, VRAM or FILE")),
    }
}

/// Laid out as NIXL's `nixlBasicDesc`. The memory type belongs to the list, so each call here takes a
/// `KVLOFT_NIXL_*` and lists only that type. Each writes the first `capacity` descriptors, and `*out_count`
/// says how many there are in all.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_nixl_descriptor {
    /// An address, or in a `KVLOFT_NIXL_FILE` list an offset.
    pub addr: usize,
    pub len: usize,
    /// The CUDA device's ordinal, the descriptor that a file was registered with, or 0.
    pub dev_id: u64,
}

impl From<Descriptor> for kvloft_nixl_descriptor {
    fn from(descriptor: Descriptor) -> Self {
        Self { addr: descriptor.address as usize, len: descriptor.size as usize, dev_id: descriptor.device }
    }
}

/// Safety: the header's pointer rules.
unsafe fn list(
    descriptors: impl Iterator<Item = Descriptor>,
    nixl_type: u32,
    (out, capacity): (*mut kvloft_nixl_descriptor, usize),
    out_count: *mut usize,
) -> Result<()> {
    let wanted = memory_type(nixl_type)?;
    let descriptors = descriptors.filter(|descriptor| descriptor.memory_type == wanted).map(Into::into);
    // SAFETY: by this function's contract.
    let (out, out_count) = unsafe { (Listing::new(out, capacity, "out")?, output(out_count, "out_count")?) };
    out_count.write(out.fill(descriptors));
    Ok(())
}

/// The regions to register with NIXL. Every descriptor of the pool lies inside one of them.
///
/// Threads: any. The descriptors are good for the life of the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_nixl_regions(
    pool: *const kvloft_pool,
    nixl_type: u32,
    out: *mut kvloft_nixl_descriptor,
    capacity: usize,
    out_count: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        list(nixl::regions(&handle::shared(pool)?.pool), nixl_type, (out, capacity), out_count)
    })
}

/// A view's spans as descriptors.
///
/// Threads: any. Hold the view until NIXL's transfer has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_nixl_descriptors(
    view: *const kvloft_view,
    nixl_type: u32,
    out: *mut kvloft_nixl_descriptor,
    capacity: usize,
    out_count: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        list(nixl::descriptors(&handle::shared(view)?.view()?), nixl_type, (out, capacity), out_count)
    })
}

/// Two lists that copy one view into a writable one of any layout: `out_from[i]` goes to `out_to[i]`, and
/// has the same length. Pools that mix memory types need a call for each pair of types; a pair that covers
/// none of the views' bytes is an error.
///
/// Threads: any, as the only user of `to`. Hold both views until NIXL's transfer has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_nixl_pairs(
    from: *const kvloft_view,
    from_type: u32,
    to: *mut kvloft_view,
    to_type: u32,
    out_from: *mut kvloft_nixl_descriptor,
    out_to: *mut kvloft_nixl_descriptor,
    capacity: usize,
    out_count: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules, and the two handles differ.
    boundary(|| unsafe {
        ensure!(from.is_null() || from != to, Invalid, "from and to are the same view");
        let (from, mut to) = (handle::shared(from)?.view()?, handle::exclusive(to)?.view_mut()?);
        let wanted = [memory_type(from_type)?, memory_type(to_type)?];
        let out_count = output(out_count, "out_count")?;
        let mut sources = Listing::new(out_from, capacity, "out_from")?;
        let pairs = nixl::pairs(&from, &mut to)?.filter(|pair| pair.map(|one| one.memory_type) == wanted);
        let targets = pairs.enumerate().map(|(index, [source, target])| {
            sources.set(index, source.into());
            target.into()
        });
        let count = Listing::new(out_to, capacity, "out_to")?.fill(targets);
        let [from_type, to_type] = wanted;
        ensure!(count > 0 || from.size() == 0, Invalid, "no bytes go from {from_type:?} to {to_type:?}");
        out_count.write(count);
        Ok(())
    })
}
