//! Turns C arguments into checked Rust values.
//!
//! Each function here needs its pointer to be NULL, or valid for the stated size and for `'a`.

use std::{
    ffi::{CStr, c_char},
    mem::MaybeUninit,
    ptr, slice,
};

use crate::{Result, error::ensure};

/// No struct of the ABI will grow to this size, so a larger claim is an unset field.
const MAX_STRUCT_BYTES: usize = 4096;

fn check_array<T>(data: *const T, count: usize, stride: usize, name: &str) -> Result<()> {
    ensure!(!data.is_null(), Invalid, "{name} is NULL");
    ensure!(data.is_aligned(), Invalid, "{name} is misaligned");
    let end = count.checked_mul(stride).and_then(|bytes| data.addr().checked_add(bytes));
    ensure!(
        end.is_some_and(|end| end <= isize::MAX as usize),
        Invalid,
        "the length of {name}, {count}, overflows"
    );
    Ok(())
}

/// Memory that is not read here, and may be NULL when it is empty.
pub(super) fn check_bytes(data: *const u8, size: usize, name: &str) -> Result<()> {
    if size == 0 { Ok(()) } else { check_array(data, size, 1, name) }
}

/// An array, which may be NULL when it is empty.
pub(super) unsafe fn array<'a, T>(data: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_array(data, count, size_of::<T>(), name)?;
    // SAFETY: not NULL, aligned and of a possible size; the caller vouches for the rest.
    Ok(unsafe { slice::from_raw_parts(data, count) })
}

/// Where a result goes. It need not be initialised.
pub(super) unsafe fn output<'a, T>(place: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    check_array(place, 1, size_of::<T>(), name)?;
    // SAFETY: not NULL and aligned; the caller vouches for the rest.
    Ok(unsafe { &mut *place.cast() })
}

/// A caller's array for results, which takes as many as fit.
pub(super) struct Listing<'a, T>(&'a mut [MaybeUninit<T>]);

impl<T> Listing<'_, T> {
    pub(super) unsafe fn new(first: *mut T, capacity: usize, name: &str) -> Result<Self> {
        if capacity == 0 {
            return Ok(Self(&mut []));
        }
        check_array(first, capacity, size_of::<T>(), name)?;
        // SAFETY: as `array`.
        Ok(Self(unsafe { slice::from_raw_parts_mut(first.cast(), capacity) }))
    }

    pub(super) fn set(&mut self, index: usize, value: T) {
        self.0.get_mut(index).map(|place| place.write(value));
    }

    /// Gives the count of all the values.
    pub(super) fn fill(self, mut values: impl Iterator<Item = T>) -> usize {
        self.0.iter_mut().zip(&mut values).map(|(place, value)| place.write(value)).count() + values.count()
    }
}

/// Where a new handle goes. It is NULL until the call succeeds.
pub(super) unsafe fn new_handle<'a, T>(place: *mut *mut T, name: &str) -> Result<&'a mut *mut T> {
    // SAFETY: as `output`.
    Ok(unsafe { output(place, name) }?.write(ptr::null_mut()))
}

/// As `new_handle`, for one that the caller need not ask for.
pub(super) unsafe fn clear_handle<T>(place: *mut *mut T) {
    if !place.is_null() {
        // SAFETY: the caller vouches for it.
        unsafe { place.write_unaligned(ptr::null_mut()) };
    }
}

/// The bytes of a C string, or `None` for NULL.
pub(super) unsafe fn optional_text<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller vouches for the terminator.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}

pub(super) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a [u8]> {
    ensure!(!text.is_null(), Invalid, "{name} is NULL");
    // SAFETY: the caller vouches for the terminator.
    Ok(unsafe { CStr::from_ptr(text) }.to_bytes())
}

/// A `#[repr(C)]` struct that later versions may lengthen.
///
/// Safety: any bytes are a valid value, all zeros are its defaults, and it has no padding.
pub(super) unsafe trait Growable: Copy {
    /// Its size in the first release that had it. Set this when the struct first grows.
    const FIRST_SIZE: usize = size_of::<Self>();
}

fn check_size<T: Growable>(size: usize, name: &str, field: &str) -> Result<()> {
    let possible = (T::FIRST_SIZE..=MAX_STRUCT_BYTES).contains(&size) && size.is_multiple_of(align_of::<T>());
    ensure!(possible, Invalid, "the {field} of {name} is {size}; set it with sizeof");
    Ok(())
}

/// Reads a struct of the caller's version: missing fields are zero, and unknown ones must be.
unsafe fn read_sized<T: Growable>(from: *const T, size: usize, name: &str) -> Result<T> {
    // SAFETY: the caller vouches for `size` bytes, and any bytes are a valid `T`.
    unsafe {
        if size == size_of::<T>() {
            return Ok(from.read());
        }
        let bytes = slice::from_raw_parts(from.cast::<u8>(), size);
        let (known, unknown) = bytes.split_at(size.min(size_of::<T>()));
        ensure!(
            unknown.iter().all(|&byte| byte == 0),
            Unsupported,
            "{name} sets a field that this version lacks"
        );
        let mut value = MaybeUninit::<T>::zeroed();
        ptr::copy_nonoverlapping(known.as_ptr(), value.as_mut_ptr().cast(), known.len());
        Ok(value.assume_init())
    }
}

/// The leading `uint32_t struct_size` of a struct.
unsafe fn struct_size<T: Growable>(from: *const T, name: &str) -> Result<usize> {
    check_array(from, 1, T::FIRST_SIZE, name)?;
    // SAFETY: not NULL and aligned, and every version begins with this field.
    let size = unsafe { from.cast::<u32>().read() } as usize;
    check_size::<T>(size, name, "struct_size").map(|()| size)
}

/// Reads a struct that begins with `struct_size`.
pub(super) unsafe fn request<T: Growable>(from: *const T, name: &str) -> Result<T> {
    // SAFETY: the caller vouches for as many bytes as the struct claims.
    unsafe { read_sized(from, struct_size(from, name)?, name) }
}

/// As `request`, but NULL means the defaults.
pub(super) unsafe fn options<T: Growable>(from: *const T, name: &str) -> Result<T> {
    // SAFETY: all zeros are a valid `T`; otherwise as `request`.
    unsafe { if from.is_null() { Ok(std::mem::zeroed()) } else { request(from, name) } }
}

/// A caller's result struct that begins with `struct_size`, checked before any work is done.
pub(super) struct Reply<T> {
    place: *mut T,
    size: usize,
}

// SAFETY: the caller lends the struct until the work has retired, whichever thread does it.
unsafe impl<T> Send for Reply<T> {}

impl<T: Growable> Reply<T> {
    /// Clears the struct, so that a failed call leaves no stale result in it.
    pub(super) unsafe fn new(place: *mut T, name: &str) -> Result<Self> {
        // SAFETY: the caller vouches for as many bytes as the struct claims.
        unsafe {
            let size = struct_size(place, name)?;
            place.cast::<u8>().add(4).write_bytes(0, size - 4);
            Ok(Self { place, size })
        }
    }

    /// Writes the fields that the caller's version has, and leaves its `struct_size`.
    pub(super) fn write(mut self, value: T) {
        self.draft(value);
    }

    /// As `write`, for what stands if the call fails before it has a result.
    pub(super) fn draft(&mut self, value: T) {
        let (from, to) = ((&raw const value).cast::<u8>(), self.place.cast::<u8>());
        // SAFETY: both structs have this many bytes, and `new`'s caller lent the place.
        unsafe { ptr::copy_nonoverlapping(from.add(4), to.add(4), self.size.min(size_of::<T>()) - 4) };
    }
}

/// An array of structs of the caller's version, `stride` bytes apart.
pub(super) struct Strided<T> {
    first: *mut T,
    count: usize,
    stride: usize,
    name: &'static str,
}

// SAFETY: the caller lends the array until the work has retired, whichever thread does it.
unsafe impl<T> Send for Strided<T> {}

impl<T: Growable> Strided<T> {
    pub(super) unsafe fn new(
        first: *const T,
        count: usize,
        stride: usize,
        name: &'static str,
    ) -> Result<Self> {
        if count > 0 {
            check_size::<T>(stride, name, "stride")?;
            check_array(first, count, stride, name)?;
        }
        Ok(Self { first: first.cast_mut(), count, stride, name })
    }

    /// Each element's address. Only fields within `FIRST_SIZE` may be reached through it.
    pub(super) fn places(&self) -> impl ExactSizeIterator<Item = *mut T> {
        (0..self.count).map(|index| self.first.wrapping_byte_add(index * self.stride))
    }

    pub(super) fn values(&self) -> impl ExactSizeIterator<Item = Result<T>> {
        // SAFETY: `new`'s caller vouched for `count` elements of `stride` bytes.
        self.places().map(|place| unsafe { read_sized(place, self.stride, self.name) })
    }
}
