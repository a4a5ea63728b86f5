//! The view handle.

use std::{ffi::c_void, ptr};

use super::{
    args::{Listing, array, new_handle, output},
    handle::{self, Handle},
    pool::kvloft_pool,
    region::{KVLOFT_MEMORY_CUDA, KVLOFT_MEMORY_FILE, KVLOFT_MEMORY_HOST, KVLOFT_MEMORY_PINNED},
    status::{boundary, kvloft_status},
};
use crate::{
    Result,
    error::{ensure, error},
    memory::{Extent, Location, Pages, Pool, ReadOnly, Span, View, ViewMut, Writable},
};

/// Whole blocks or one layer of some pages, which it holds until it is released.
pub struct kvloft_view;

pub enum HeldView {
    ReadOnly(Pages<ReadOnly>, Extent),
    Writable(Pages<Writable>, Extent),
}

impl Handle for kvloft_view {
    type Value = HeldView;
    const NAME: &'static str = "view";
}

impl HeldView {
    pub(super) fn view(&self) -> Result<View<'_>> {
        match self {
            Self::ReadOnly(pages, extent) => pages.view(*extent),
            Self::Writable(pages, extent) => pages.view(*extent),
        }
    }

    pub(super) fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        match self {
            Self::ReadOnly(..) => Err(error!(Invalid, "the destination is a read-only view")),
            Self::Writable(pages, extent) => pages.view_mut(*extent),
        }
    }
}

/// Safety: as `array`.
pub(super) unsafe fn page_numbers<'a>(pages: *const u32, n_pages: usize, name: &str) -> Result<&'a [u32]> {
    ensure!(
        n_pages <= Pool::MAX_HELD_PAGES,
        Limit,
        "n_pages is {n_pages}; the limit is {}",
        Pool::MAX_HELD_PAGES
    );
    // SAFETY: by this function's contract.
    unsafe { array(pages, n_pages, name) }
}

/// ---- For `kvloft_pool_view` and its spans
///
/// In place of a layer: whole blocks.
pub const KVLOFT_ALL_LAYERS: u32 = 0xffff_ffff;

/// Shares its pages with other readers and with saves. Do not write through it.
pub const KVLOFT_VIEW_READ_ONLY: u32 = 0;
/// Shuts every other view and transfer out of its pages, in all their layers.
pub const KVLOFT_VIEW_WRITABLE: u32 = 1;

/// Holds all of the pages, or none with `KVLOFT_ERROR_BUSY`. `access` is a `KVLOFT_VIEW_*`.
///
/// Threads: any. Keeps the pool, and no pointer. End `*out_view` with `kvloft_view_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_pool_view(
    pool: *const kvloft_pool,
    pages: *const u32,
    n_pages: usize,
    layer: u32,
    access: u32,
    out_view: *mut *mut kvloft_view,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (out, pool) = (new_handle(out_view, "out_view")?, &handle::shared(pool)?.pool);
        let pages = page_numbers(pages, n_pages, "pages")?;
        let extent = if layer == KVLOFT_ALL_LAYERS { Extent::Block } else { Extent::Layer(layer) };
        let held = match access {
            KVLOFT_VIEW_READ_ONLY => HeldView::ReadOnly(pool.read(pages)?, extent),
            KVLOFT_VIEW_WRITABLE => HeldView::Writable(pool.write(pages)?, extent),
            other => return Err(error!(Invalid, "access is {other}, which is no KVLOFT_VIEW_*")),
        };
        held.view()?;
        *out = handle::create(held);
        Ok(())
    })
}

/// The `file_offset` of a span that is memory.
pub const KVLOFT_NOT_A_FILE: u64 = 0xffff_ffff_ffff_ffff;

/// Bytes of a view that lie side by side.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_span {
    /// A `KVLOFT_MEMORY_*`.
    pub memory_type: u32,
    /// The CUDA device's ordinal, the descriptor that a file was registered with, or 0.
    pub device_id: u32,
    /// A host or device address. NULL for a file, so that an offset is never taken for a pointer.
    pub data: *mut c_void,
    /// From the start of the file, or `KVLOFT_NOT_A_FILE`.
    pub file_offset: u64,
    pub size: u64,
}

impl From<Span> for kvloft_span {
    fn from(Span { start, size }: Span) -> Self {
        let (memory_type, device_id, address, file_offset) = match start {
            Location::Host { address } => (KVLOFT_MEMORY_HOST, 0, address, KVLOFT_NOT_A_FILE),
            Location::Pinned { address } => (KVLOFT_MEMORY_PINNED, 0, address, KVLOFT_NOT_A_FILE),
            Location::Cuda { device, address } => (KVLOFT_MEMORY_CUDA, device, address, KVLOFT_NOT_A_FILE),
            Location::File { descriptor, offset } => (KVLOFT_MEMORY_FILE, descriptor as u32, 0, offset),
        };
        Self {
            memory_type,
            device_id,
            data: ptr::with_exposed_provenance_mut(address as usize),
            file_offset,
            size,
        }
    }
}

/// Lists a view's bytes in stored order, page after page; a contiguous view has one span. It writes the
/// first `capacity` spans, and `*out_count` says how many there are in all.
///
/// Threads: any. The spans are good until the view is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_view_spans(
    view: *const kvloft_view,
    out_spans: *mut kvloft_span,
    capacity: usize,
    out_count: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (view, out_count) = (handle::shared(view)?.view()?, output(out_count, "out_count")?);
        out_count.write(Listing::new(out_spans, capacity, "out_spans")?.fill(view.spans().map(Into::into)));
        Ok(())
    })
}

/// Lets go of the view's pages. Whatever uses its spans or descriptors must have finished.
///
/// Threads: any, as the handle's only user. Takes `view`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_view_release(view: *mut kvloft_view) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::take(view) }.map(drop))
}
