//! Values with small, stable numbers.

use std::ops::{Index, IndexMut};

/// A free place holds the default value, so a stale number reads as empty and needs no check.
#[derive(Default)]
pub(super) struct Slab<T> {
    values: Vec<T>,
    free: Vec<u32>,
}

impl<T: Default> Slab<T> {
    pub(super) fn insert(&mut self, value: T) -> u32 {
        if let Some(number) = self.free.pop() {
            self[number] = value;
            return number;
        }
        self.values.reserve_exact(self.next_step());
        self.values.push(value);
        self.values.len() as u32 - 1
    }

    pub(super) fn remove(&mut self, number: u32) -> T {
        self.free.push(number);
        std::mem::take(&mut self[number])
    }

    pub(super) fn get(&self, number: u32) -> Option<&T> {
        self.values.get(number as usize)
    }

    pub(super) fn len(&self) -> usize {
        self.values.len() - self.free.len()
    }

    /// One more than the highest number that has been in use.
    pub(super) fn places(&self) -> usize {
        self.values.len()
    }

    /// Every place, free or not.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.values)
    }

    pub(super) fn bytes(&self) -> usize {
        self.values.capacity() * size_of::<T>() + self.free.capacity() * size_of::<u32>()
    }

    /// What the next insert would allocate.
    pub(super) fn growth_bytes(&self) -> usize {
        if self.free.is_empty() { self.next_step() * size_of::<T>() } else { 0 }
    }

    fn next_step(&self) -> usize {
        if self.values.len() == self.values.capacity() { self.values.len() / 4 + 1 } else { 0 }
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    fn index(&self, number: u32) -> &T {
        &self.values[number as usize]
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    fn index_mut(&mut self, number: u32) -> &mut T {
        &mut self.values[number as usize]
    }
}

/// The room for a list that grows from `len` to `needed`. The slack is an eighth, where `Vec` would double.
pub(super) fn grown_capacity(len: usize, needed: usize) -> usize {
    if len == 0 { needed } else { needed.max(len + len / 8 + 16) }
}

/// Whether more than about a quarter of a list's room is unused.
pub(super) fn is_wasteful(capacity: usize, len: usize) -> bool {
    capacity > len + len / 3 + 32
}

pub(super) fn reserve_for<T>(values: &mut Vec<T>, needed: usize) {
    if needed > values.capacity() {
        values.reserve_exact(grown_capacity(values.len(), needed) - values.len());
    }
}

pub(super) fn shorten<T>(values: &mut Vec<T>, len: usize) {
    values.truncate(len);
    if is_wasteful(values.capacity(), len) {
        values.shrink_to_fit();
    }
}

pub(super) fn spilled_bytes<A: smallvec::Array>(values: &smallvec::SmallVec<A>) -> usize {
    if values.spilled() { values.capacity() * size_of::<A::Item>() } else { 0 }
}

/// A hash map's allocation, from its load limit of 7/8 and one control byte an entry.
pub(super) fn map_bytes<K, V, S>(map: &std::collections::HashMap<K, V, S>) -> usize {
    map.capacity() * 8 / 7 * (size_of::<(K, V)>() + 1)
}
