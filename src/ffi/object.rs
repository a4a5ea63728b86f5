//! Reservations and borrows: an object's bytes with no staging buffer.

use std::ffi::c_void;

use super::{
    args::{new_handle, output},
    handle::{self, Handle},
    item::{Items, KVLOFT_ITEM_FAILED, Role, kvloft_item, outcome_code},
    op::timeout,
    status::{boundary, kvloft_status},
    store::kvloft_store,
};
use crate::{
    Result,
    error::error,
    op::Control,
    store::{Borrow, Item, Reservation, Store},
};

/// Room for an object that nobody sees until it is committed.
pub struct kvloft_reservation;

impl Handle for kvloft_reservation {
    type Value = Reservation;
    const NAME: &'static str = "reservation";
}

/// An object's verified bytes. No eviction, purge or reject reuses their room until it is released.
pub struct kvloft_borrow;

impl Handle for kvloft_borrow {
    type Value = Borrow;
    const NAME: &'static str = "borrow";
}

/// Runs a call that takes one item and may give a handle.
///
/// Safety: the header's pointer rules.
unsafe fn open_item<H: Handle>(
    store: *const kvloft_store,
    (item, item_size, stores): (*mut kvloft_item, usize, bool),
    timeout_ms: u32,
    out: &mut *mut H,
    open: impl FnOnce(&Store, &mut Item<'_>, &Control) -> Result<Option<H::Value>>,
) -> Result<()> {
    // SAFETY: by this function's contract.
    let store = unsafe { handle::shared(store) }?;
    // SAFETY: as above; the loan ends here.
    let mut loan = unsafe { Items::borrow(store, Role { stores, has_bytes: false }, item, 1, item_size) }?;
    let opened = open(store, &mut loan.items[0], &store.control(timeout(timeout_ms)));
    loan.give_back();
    if let Some(value) = opened? {
        *out = handle::create(value);
    }
    Ok(())
}

/// Sets aside `item->size` bytes for the item, to be written in place. `*out_reservation` is NULL when there
/// is nothing to write: the outcome is then done (the name is there already), no room or write limit.
///
/// Threads: any. Keeps no pointer. End the reservation with `kvloft_reservation_commit` or `_abort`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_reserve(
    store: *const kvloft_store,
    item: *mut kvloft_item,
    item_size: usize,
    timeout_ms: u32,
    out_reservation: *mut *mut kvloft_reservation,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let out = new_handle(out_reservation, "out_reservation")?;
        open_item(store, (item, item_size, true), timeout_ms, out, Store::reserve)
    })
}

/// The reserved bytes, as one range. They start out as whatever was there before, so write all of them.
///
/// Threads: any, as the handle's only user. The bytes last until the reservation ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_reservation_bytes(
    reservation: *mut kvloft_reservation,
    out_data: *mut *mut c_void,
    out_size: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (out_data, out_size) = (output(out_data, "out_data")?, output(out_size, "out_size")?);
        let bytes = handle::exclusive(reservation)?.bytes_mut();
        out_size.write(bytes.len());
        out_data.write(bytes.as_mut_ptr().cast());
        Ok(())
    })
}

/// Checksums the bytes and makes the object visible. The outcome is done, or missing if a purge took the
/// name meanwhile, or no room if a server refused it; `out_outcome` may be NULL.
///
/// Threads: any, as the handle's only user. Takes `reservation`, whatever the status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_reservation_commit(
    reservation: *mut kvloft_reservation,
    timeout_ms: u32,
    out_outcome: *mut u32,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let taken = handle::take(reservation);
        let mut unwanted = KVLOFT_ITEM_FAILED;
        let out_outcome = match out_outcome.is_null() {
            true => &mut unwanted,
            false => output(out_outcome, "out_outcome")?.write(KVLOFT_ITEM_FAILED),
        };
        let reservation = taken?.ok_or_else(|| error!(Invalid, "reservation is NULL"))?;
        let control = reservation.store().control(timeout(timeout_ms));
        *out_outcome = outcome_code(reservation.commit(&control)?);
        Ok(())
    })
}

/// Ends a reservation with nothing stored, and gives its room back.
///
/// Threads: any, as the handle's only user. Takes `reservation`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_reservation_abort(reservation: *mut kvloft_reservation) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::take(reservation) }.map(drop))
}

/// Verifies the item's object and lends it: in place on tmpfs, and otherwise in a private buffer.
/// `*out_borrow` is NULL unless the outcome is done.
///
/// Threads: any. Keeps no pointer. End the borrow with `kvloft_borrow_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_store_borrow(
    store: *const kvloft_store,
    item: *mut kvloft_item,
    item_size: usize,
    timeout_ms: u32,
    out_borrow: *mut *mut kvloft_borrow,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let out = new_handle(out_borrow, "out_borrow")?;
        open_item(store, (item, item_size, false), timeout_ms, out, Store::borrow)
    })
}

/// The borrowed bytes, as one read-only range.
///
/// Threads: any. The bytes last until the borrow is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_borrow_bytes(
    borrow: *const kvloft_borrow,
    out_data: *mut *const c_void,
    out_size: *mut usize,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        let (out_data, out_size) = (output(out_data, "out_data")?, output(out_size, "out_size")?);
        let bytes = handle::shared(borrow)?.bytes();
        out_size.write(bytes.len());
        out_data.write(bytes.as_ptr().cast());
        Ok(())
    })
}

/// Ends a borrow. `KVLOFT_ERROR_DAMAGED` says that damage to the store's table took its pin away
/// meanwhile, so what was read from it must not be used.
///
/// Threads: any, as the handle's only user. Takes `borrow`, whatever the status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_borrow_release(borrow: *mut kvloft_borrow) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe { handle::take(borrow) }?.map_or(Ok(()), Borrow::release))
}
