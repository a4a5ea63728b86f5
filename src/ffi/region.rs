//! Registered memory.

use std::{ffi::c_void, sync::Arc};

use super::{
    args::{Growable, check_bytes, output, request},
    handle,
    status::{boundary, kvloft_status},
    store::kvloft_store,
};
use crate::{
    Result,
    error::{ensure, error},
    memory::{Location, Region},
};

/// ---- Types of memory, and a flag, for `kvloft_region`
pub const KVLOFT_MEMORY_HOST: u32 = 0;
/// Host memory that the caller has page-locked. It needs no CUDA driver.
pub const KVLOFT_MEMORY_PINNED: u32 = 1;
/// Registering this loads the CUDA driver. With no driver or device it is `KVLOFT_ERROR_UNSUPPORTED`.
pub const KVLOFT_MEMORY_CUDA: u32 = 2;
/// A range of an open regular file. It has offsets and no addresses.
pub const KVLOFT_MEMORY_FILE: u32 = 3;

/// The region is another process's, and kvloft neither checks nor touches it. A pool over such regions
/// describes a peer's pages for NIXL, and refuses saves, loads and copies.
pub const KVLOFT_REGION_REMOTE: u32 = 1;

/// Memory to register.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_region {
    pub struct_size: u32,
    /// A `KVLOFT_MEMORY_*`. Segments can name host and pinned memory, and planes any.
    pub memory_type: u32,
    /// NULL for a file.
    pub data: *mut c_void,
    pub size: u64,
    /// The CUDA device's ordinal, or the file's descriptor.
    pub device_id: u32,
    /// 0 or `KVLOFT_REGION_REMOTE`.
    pub flags: u32,
    /// Where the region starts in its file.
    pub file_offset: u64,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_region {}

impl kvloft_region {
    /// Safety: as `kvloft_store_register`.
    unsafe fn lend(&self) -> Result<Arc<Region>> {
        match self.flags {
            // SAFETY: by this function's contract.
            0 => unsafe { Region::borrow(self.start()?, self.size) },
            KVLOFT_REGION_REMOTE => Region::remote(self.start()?, self.size),
            _ => Err(error!(Unsupported, "the region sets a flag that this version lacks")),
        }
    }

    fn start(&self) -> Result<Location> {
        let Self { memory_type, data, size, device_id, file_offset, .. } = *self;
        let id = i32::try_from(device_id).map_err(|_| error!(Invalid, "device_id is {device_id}"))?;
        if memory_type == KVLOFT_MEMORY_FILE {
            ensure!(data.is_null(), Invalid, "a file region has data; give its file_offset");
            return Ok(Location::File { descriptor: id, offset: file_offset });
        }
        let address = data.expose_provenance() as u64;
        let start = match memory_type {
            KVLOFT_MEMORY_HOST => Location::Host { address },
            KVLOFT_MEMORY_PINNED => Location::Pinned { address },
            KVLOFT_MEMORY_CUDA => Location::Cuda { device: device_id, address },
            other => return Err(error!(Invalid, "memory_type is {other}, an unknown storage type")),
        };
        ensure!(file_offset == 0, Invalid, "a region of memory has a file_offset");
        ensure!(id == 0 || memory_type == KVLOFT_MEMORY_CUDA, Invalid, "a host region has a device_id");
        check_bytes(data.cast(), size as usize, "the region's data").map(|()| start)
    }
}

/// Registers memory, so that segments and planes can name it and have their bounds checked. The id is
/// never 0.
///
/// Threads: any. Borrows the memory, and its CUDA context, until it is unregistered, or until the store has
/// closed and its pools have ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_register(
    store: *const kvloft_store,
    region: *const kvloft_region,
    out_id: *mut u64,
) -> kvloft_status {
    // SAFETY: the header's pointer rules, and the loan above.
    boundary(|| unsafe {
        let (store, region) = (handle::shared(store)?, request(region, "region")?);
        let out_id = output(out_id, "out_id")?;
        out_id.write(store.register(region.lend()?));
        Ok(())
    })
}

/// Forgets a region. That is `KVLOFT_ERROR_BUSY` while a pool lies over it, or an operation that names it has
/// not retired.
///
/// Threads: any. Once it succeeds, the memory is the caller's alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_unregister(store: *const kvloft_store, region: u64) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::shared(store) }?.unregister(region))
}
