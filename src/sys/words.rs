//! A large array for random access, on huge pages where the system has them.

use std::{
    io,
    ops::{Deref, DerefMut},
    slice,
};

use super::map::Mapping;

#[derive(Default)]
pub struct Words(Option<Mapping>);

impl Words {
    pub fn zeroed(count: usize) -> io::Result<Self> {
        Mapping::private(count * size_of::<u64>()).map(|mapping| Self(Some(mapping)))
    }
}

impl Deref for Words {
    type Target = [u64];

    #[inline]
    fn deref(&self) -> &[u64] {
        // SAFETY: the mapping is private, aligned and zeroed at first, and only this value can reach it.
        self.0.as_ref().map_or(&[], |map| unsafe { slice::from_raw_parts(map.start().cast(), map.len() / 8) })
    }
}

impl DerefMut for Words {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u64] {
        let Some(map) = &self.0 else { return &mut [] };
        // SAFETY: as in `deref`, and this value is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(map.start().cast(), map.len() / 8) }
    }
}
