//! The item struct, to and from the core's.

use std::{
    ffi::{c_char, c_void},
    ptr,
    sync::Arc,
};

use super::args::{Growable, Strided, array, optional_text, text};
use crate::{
    Error, Result,
    error::{ensure, error},
    key::Name,
    memory::{Region, Segments},
    store::{Batch, Item, Metadata, Outcome, Store},
};

/// One piece of an object in the caller's memory: `size` bytes at `data`, or at `offset` in a region.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_segment {
    /// NULL when `region` is set. A put only reads it.
    pub data: *mut c_void,
    pub size: u64,
    /// From `kvloft_store_register`, or 0.
    pub region: u64,
    pub offset: u64,
}

/// ---- What became of an item: `kvloft_item.outcome`
///
/// It is not known what became of the item; the call's status says why. A zeroed item says this.
pub const KVLOFT_ITEM_FAILED: u32 = 0;
/// Found, read or stored. A put of a name that is there already is done, and changes nothing.
pub const KVLOFT_ITEM_DONE: u32 = 1;
/// No tier has it.
pub const KVLOFT_ITEM_MISSING: u32 = 2;
/// The memory given is not of the object's size, which is in `object_size`.
pub const KVLOFT_ITEM_WRONG_SIZE: u32 = 3;
/// The object failed its check, and has been dropped.
pub const KVLOFT_ITEM_DAMAGED: u32 = 4;
/// The object is larger than the store, or than what may be evicted for it just now.
pub const KVLOFT_ITEM_NO_ROOM: u32 = 5;

/// The disk has taken its bytes for the day: see the URL option daily_writes.
pub const KVLOFT_ITEM_WRITE_LIMIT: u32 = 6;

/// The most that `kvloft_item.metadata` holds.
pub const KVLOFT_MAX_METADATA_BYTES: usize = 32;

/// One object of a batch. Start from all zeros, and pass `sizeof(kvloft_item)` as the stride.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_item {
    /// 1 to 255 bytes.
    pub name: *const c_char,
    /// A put's source or a get's destination, in one piece. A put only reads it.
    pub data: *mut c_void,
    /// The size of `data`, or how much to reserve.
    pub size: u64,
    /// In place of `data` and `size`: the object's pieces, in order.
    pub segments: *const kvloft_segment,
    pub n_segments: usize,
    /// The object without which this one is useless, or NULL. It is evicted after this one. Give this and
    /// the next two to a put, and also to a read that may promote the object to a faster tier.
    pub parent: *const c_char,
    /// Any name, or NULL. The objects that name one group are evicted together.
    pub group: *const c_char,
    /// -128 to 127. Lower priorities are evicted first.
    pub priority: i32,
    /// Out: a `KVLOFT_ITEM_*`.
    pub outcome: u32,
    /// Out: the object's true size.
    pub object_size: u64,
    /// Given to a put, checked with the object, and filled in by a hit.
    pub metadata: [u8; KVLOFT_MAX_METADATA_BYTES],
    pub metadata_size: usize,
}

// SAFETY: integers and pointers only, with no padding.
unsafe impl Growable for kvloft_item {}

const MAX_SEGMENTS: usize = 1 << 24;

/// The regions that some work uses. They cannot be unregistered until this is dropped.
#[derive(Default)]
pub(super) struct HeldRegions(Vec<(u64, Arc<Region>)>);

impl HeldRegions {
    fn locate(&mut self, store: &Store, segment: &kvloft_segment) -> Result<*mut u8> {
        ensure!(segment.data.is_null(), Invalid, "a segment has both data and a region");
        if self.0.last().is_none_or(|(id, _)| *id != segment.region) {
            self.0.push((segment.region, store.regions().get(segment.region)?));
        }
        let (_, region) = &self.0[self.0.len() - 1];
        region.locate(segment.offset, segment.size).map(ptr::with_exposed_provenance_mut)
    }

    /// The caller's memory, given as `data` and `size` or as segments.
    ///
    /// Safety: the memory is on loan for `'a`, and is writable if it becomes a destination.
    pub(super) unsafe fn lend<'a>(
        &mut self,
        store: &Store,
        (data, size): (*mut c_void, u64),
        (segments, n_segments): (*const kvloft_segment, usize),
    ) -> Result<Segments<'a>> {
        ensure!(n_segments <= MAX_SEGMENTS, Limit, "n_segments is {n_segments}; the limit is {MAX_SEGMENTS}");
        ensure!(n_segments == 0 || data.is_null(), Invalid, "both data and segments are set");
        let whole = [kvloft_segment { data, size, region: 0, offset: 0 }];
        // SAFETY: by this function's contract.
        let listed = unsafe { array(segments, n_segments, "segments") }?;
        let mut bytes = Segments::default();
        for segment in if listed.is_empty() { &whole } else { listed } {
            let total = bytes.len().checked_add(segment.size).filter(|&total| total <= isize::MAX as u64);
            ensure!(total.is_some(), Invalid, "a size of {} bytes overflows", segment.size);
            let start = match segment.region {
                0 if segment.offset != 0 => {
                    return Err(error!(Invalid, "a segment has an offset and no region"));
                }
                0 => segment.data.cast(),
                _ => self.locate(store, segment)?,
            };
            super::args::check_bytes(start, segment.size as usize, "data")?;
            // SAFETY: by this function's contract, or `kvloft_store_register`'s.
            unsafe { bytes.push_raw(start, segment.size as usize) };
        }
        Ok(bytes)
    }
}

pub(super) fn priority(priority: i32) -> Result<i8> {
    priority.try_into().map_err(|_| error!(Invalid, "priority is {priority}; it must be -128 to 127"))
}

pub(super) fn outcome_code(outcome: Outcome) -> u32 {
    match outcome {
        Outcome::Failed => KVLOFT_ITEM_FAILED,
        Outcome::Done => KVLOFT_ITEM_DONE,
        Outcome::Missing => KVLOFT_ITEM_MISSING,
        Outcome::WrongSize => KVLOFT_ITEM_WRONG_SIZE,
        Outcome::Damaged => KVLOFT_ITEM_DAMAGED,
        Outcome::NoRoom => KVLOFT_ITEM_NO_ROOM,
        Outcome::WriteLimit => KVLOFT_ITEM_WRITE_LIMIT,
    }
}

/// Which of an item's fields a call reads and writes.
#[derive(Clone, Copy)]
pub(super) struct Role {
    /// It makes an object, so the fields that describe one are inputs.
    pub stores: bool,
    pub has_bytes: bool,
}

impl From<Batch> for Role {
    fn from(batch: Batch) -> Self {
        Self { stores: batch == Batch::Put, has_bytes: batch != Batch::Exists }
    }
}

/// A caller's items, on loan until this is dropped.
pub(super) struct Items {
    pub items: Vec<Item<'static>>,
    places: Strided<kvloft_item>,
    role: Role,
    regions: HeldRegions,
}

impl Items {
    /// Marks every item as failed first, so that a refused call leaves no outcome of an earlier one.
    ///
    /// Safety: the items and all that they point to stay valid while the result lives.
    pub(super) unsafe fn borrow(
        store: &Store,
        role: Role,
        first: *mut kvloft_item,
        count: usize,
        stride: usize,
    ) -> Result<Self> {
        ensure!(count <= Batch::MAX_ITEMS, Limit, "n_items is {count}; the limit is {}", Batch::MAX_ITEMS);
        // SAFETY: by this function's contract.
        unsafe {
            let places = Strided::new(first, count, stride, "items")?;
            places.places().for_each(|place| (*place).outcome = KVLOFT_ITEM_FAILED);
            let (mut items, mut regions) = (Vec::new(), HeldRegions::default());
            items
                .try_reserve_exact(count)
                .map_err(|cause| Error::io(format_args!("hold {count} items"), cause))?;
            for (index, raw) in places.values().enumerate() {
                let item = raw.and_then(|raw| raw.lend(store, role, &mut regions));
                items.push(item.map_err(|error| error.within(format_args!("item {index}")))?);
            }
            Ok(Self { items, places, role, regions })
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.items.iter().fold(0, |sum, item| sum.saturating_add(item.bytes.len()))
    }

    /// Writes the results into the caller's items, and ends the loan.
    pub(super) fn give_back(self) {
        for (place, item) in self.places.places().zip(&self.items) {
            // SAFETY: the items are on loan, and every version of the struct has these fields.
            let raw = unsafe { &mut *place };
            (raw.outcome, raw.object_size) = (outcome_code(item.outcome), item.size);
            if !self.role.stores {
                let is_hit = matches!(item.outcome, Outcome::Done | Outcome::WrongSize);
                (raw.metadata, raw.metadata_size) =
                    if is_hit { item.metadata } else { Metadata::default() }.padded();
            }
        }
        drop(self.regions);
    }
}

impl kvloft_item {
    /// Safety: all that the item points to stays valid for `'a`.
    unsafe fn lend<'a>(&self, store: &Store, role: Role, regions: &mut HeldRegions) -> Result<Item<'a>> {
        // SAFETY: by this function's contract.
        unsafe {
            let mut item = Item::new(Name::new(text(self.name, "name")?)?);
            if role.has_bytes {
                item.bytes = regions.lend(store, (self.data, self.size), (self.segments, self.n_segments))?;
            }
            let name = |name, field| {
                optional_text(name).map(Name::new).transpose().map_err(|error| error.within(field))
            };
            (item.parent, item.group) = (name(self.parent, "parent")?, name(self.group, "group")?);
            item.priority = priority(self.priority)?;
            if role.stores {
                let too_long = || error!(Limit, "metadata_size is {}; the limit is 32", self.metadata_size);
                item.metadata = Metadata::new(self.metadata.get(..self.metadata_size).ok_or_else(too_long)?)?;
                item.size = self.size;
            }
            Ok(item)
        }
    }
}
