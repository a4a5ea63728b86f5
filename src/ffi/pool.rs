//! The pool handle: planes, and the short way to describe them.

use std::sync::Arc;

use super::{
    args::{Growable, Strided, array, new_handle, request},
    handle::{self, Handle},
    status::{boundary, kvloft_status},
    store::kvloft_store,
};
use crate::{
    Result,
    error::{ensure, error},
    memory::{Axis, Element, Order, Plane, Pool, Shape},
    store::Store,
};

/// An engine's KV memory, addressed by page number.
pub struct kvloft_pool;

pub struct StorePool {
    pub pool: Arc<Pool>,
    /// Its threads run the pool's copies.
    pub store: Store,
}

impl Handle for kvloft_pool {
    type Value = StorePool;
    const NAME: &'static str = "pool";
}

/// ---- What a plane holds: `element` of `kvloft_plane` and `kvloft_shape`
///
/// Opaque, so never encoded lossily.
pub const KVLOFT_ELEMENT_BYTES: u32 = 0;
pub const KVLOFT_ELEMENT_F16: u32 = 1;
pub const KVLOFT_ELEMENT_BF16: u32 = 2;
pub const KVLOFT_ELEMENT_F32: u32 = 3;

fn element(element: u32) -> Result<Element> {
    match element {
        KVLOFT_ELEMENT_BYTES => Ok(Element::Bytes),
        KVLOFT_ELEMENT_F16 => Ok(Element::F16),
        KVLOFT_ELEMENT_BF16 => Ok(Element::Bf16),
        KVLOFT_ELEMENT_F32 => Ok(Element::F32),
        other => Err(error!(Invalid, "element is {other}, which is no KVLOFT_ELEMENT_*")),
    }
}

/// The most axes of a `kvloft_plane`.
pub const KVLOFT_MAX_AXES: usize = 4;

/// `count` places, `stride` bytes apart.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_axis {
    pub count: u64,
    pub stride: u64,
}

/// One layer's share of every page, or a part of it such as its keys. A run lies at
/// `offset + page * page_stride + i0 * axes[0].stride + i1 * axes[1].stride + ...` in the region.
///
/// A block is stored as its planes in order, and a plane as its runs in the order of its axes, the last
/// fastest. Strides play no part, so a block loads into any pool that lists the same elements in the same
/// order. Name that order in the cache's identity.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_plane {
    /// From `kvloft_store_register`.
    pub region: u64,
    pub offset: u64,
    pub page_stride: u64,
    pub run_bytes: u64,
    pub axes: [kvloft_axis; KVLOFT_MAX_AXES],
    pub n_axes: usize,
    /// Planes come in the order of their layers, from 0 and with no gap.
    pub layer: u32,
    /// A `KVLOFT_ELEMENT_*`. The address, the strides and the run must be multiples of its size.
    pub element: u32,
}

// SAFETY: integers only, with no padding.
unsafe impl Growable for kvloft_plane {}

impl kvloft_plane {
    fn checked(self, store: &Store) -> Result<Plane> {
        let Self { region, offset, page_stride, run_bytes, n_axes, layer, .. } = self;
        ensure!(n_axes <= KVLOFT_MAX_AXES, Limit, "n_axes is {n_axes}; the limit is {KVLOFT_MAX_AXES}");
        Ok(Plane {
            axes: self.axes[..n_axes]
                .iter()
                .map(|&kvloft_axis { count, stride }| Axis { count, stride })
                .collect(),
            element: element(self.element)?,
            ..Plane::new(&store.regions().get(region)?, offset, page_stride, run_bytes, layer)
        })
    }
}

/// Makes a pool of any layout, from at most 2,048 planes; `stride` is `sizeof(kvloft_plane)`. Planes may
/// interleave. Overlap, overflow, misalignment and a plane outside its region are refused. Two pools may
/// share memory, but a page of one is then not held against the other.
///
/// Threads: any. Keeps the store open and the regions registered. End `*out_pool` with `kvloft_pool_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_pool_new(
    store: *const kvloft_store,
    planes: *const kvloft_plane,
    n_planes: usize,
    stride: usize,
    n_pages: u32,
    out_pool: *mut *mut kvloft_pool,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (out, store) = (new_handle(out_pool, "out_pool")?, handle::shared(store)?.clone());
        Plane::check_count(n_planes)?;
        let planes = Strided::new(planes, n_planes, stride, "planes")?;
        let checked = planes.values().enumerate().map(|(index, plane)| {
            plane?.checked(&store).map_err(|error| error.within(format_args!("plane {index}")))
        });
        *out =
            handle::create(StorePool { pool: Pool::new(checked.collect::<Result<_>>()?, n_pages)?, store });
        Ok(())
    })
}

/// ---- Common layouts: `kvloft_shape.order`
///
/// One tensor of [page][layer][part].
pub const KVLOFT_ORDER_CONTIGUOUS: u32 = 0;
/// A tensor of [page][part] for each layer.
pub const KVLOFT_ORDER_LAYER_PAGE_PART: u32 = 1;
/// A tensor of [part][page] for each layer.
pub const KVLOFT_ORDER_LAYER_PART_PAGE: u32 = 2;

/// Where a tensor starts.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_tensor {
    pub region: u64,
    pub offset: u64,
}

/// A pool whose layers are all alike. A part is a layer's keys or values, or with MLA its one latent.
/// Every order stores a block as [layer][part].
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_shape {
    pub struct_size: u32,
    /// A `KVLOFT_ORDER_*`.
    pub order: u32,
    pub tensors: *const kvloft_tensor,
    pub n_tensors: usize,
    pub n_pages: u32,
    pub n_layers: u32,
    /// 2 for keys and values, and 1 for MLA.
    pub n_parts: u32,
    /// A `KVLOFT_ELEMENT_*`.
    pub element: u32,
    /// One part of one layer of one page.
    pub part_bytes: u64,
    /// 0, or a power of two: tensors start on a multiple of it, and the step between pages is padded to one.
    pub alignment: u64,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_shape {}

/// `kvloft_pool_new` for the common layouts.
///
/// Threads: any. Keeps the store open and the regions registered. End `*out_pool` with `kvloft_pool_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_pool_from_shape(
    store: *const kvloft_store,
    shape: *const kvloft_shape,
    out_pool: *mut *mut kvloft_pool,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (out, store) = (new_handle(out_pool, "out_pool")?, handle::shared(store)?.clone());
        let given = request(shape, "shape")?;
        let kvloft_shape { n_tensors, n_pages, n_layers, n_parts, part_bytes, .. } = given;
        let order = match given.order {
            KVLOFT_ORDER_CONTIGUOUS => Order::Contiguous,
            KVLOFT_ORDER_LAYER_PAGE_PART => Order::LayerPagePart,
            KVLOFT_ORDER_LAYER_PART_PAGE => Order::LayerPartPage,
            other => return Err(error!(Invalid, "order is {other}, which is no KVLOFT_ORDER_*")),
        };
        let most = Plane::MAX_PER_POOL;
        ensure!(n_tensors <= most, Limit, "n_tensors is {n_tensors}; the limit is {most}");
        let tensors = array(given.tensors, n_tensors, "tensors")?.iter();
        let tensors = tensors.map(|tensor| Ok((store.regions().get(tensor.region)?, tensor.offset)));
        let (element, alignment) = (element(given.element)?, given.alignment.max(1));
        let shape = Shape { order, n_pages, n_layers, n_parts, part_bytes, element, alignment };
        let planes = shape.planes(&tensors.collect::<Result<Vec<_>>>()?)?;
        *out = handle::create(StorePool { pool: Pool::new(planes, n_pages)?, store });
        Ok(())
    })
}

/// Frees the handle. The pool ends when its views are released and its operations have retired. A pool
/// over CUDA memory then frees pinned memory, for which the driver may wait until the device is idle.
///
/// Threads: any, as the handle's only user. Takes `pool`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_pool_free(pool: *mut kvloft_pool) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::take(pool) }.map(drop))
}
