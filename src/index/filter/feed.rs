//! Keeps a filter up to date with an index's device blocks.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use super::{Filter, Producer, table::Table};

/// A B-tree entry with its share of a half-full node.
const OMITTED_KEY_BYTES: usize = 32;

pub(in crate::index) struct Feed {
    filter: Arc<Filter>,
    /// The owners of keys that found no room. They go in when there is room again.
    omitted: BTreeMap<u64, u32>,
}

impl Feed {
    pub(in crate::index) fn new(filter: Arc<Filter>) -> Self {
        Self { filter, omitted: BTreeMap::new() }
    }

    pub(in crate::index) fn omitted(&self) -> usize {
        self.omitted.len()
    }

    pub(in crate::index) fn bytes(&self) -> usize {
        self.omitted.len() * OMITTED_KEY_BYTES
    }

    /// Takes lists of keys, each with whether they gained an owner or lost one.
    pub(in crate::index) fn apply<'a>(&mut self, changes: impl Iterator<Item = (&'a [u64], bool)>) {
        let (omitted, capacity) = (&mut self.omitted, self.filter.capacity);
        // A broken filter says so to whoever publishes it. The index is still right.
        let _ = self.filter.change(|Producer { table, .. }| {
            for (keys, gained) in changes {
                if gained { add(omitted, table, capacity, keys) } else { withdraw(omitted, table, keys) }
            }
            readmit(omitted, table, capacity);
        });
    }
}

fn add(omitted: &mut BTreeMap<u64, u32>, table: &mut Table, capacity: usize, keys: &[u64]) {
    table.each(keys, |table, key, address| {
        // Once the table has proved full, kicks would only slow every insert down.
        if !table.insert(key, address, omitted.is_empty() || table.keys() < capacity) {
            *omitted.entry(key).or_default() += 1;
        }
        true
    });
}

fn withdraw(omitted: &mut BTreeMap<u64, u32>, table: &mut Table, keys: &[u64]) {
    table.each(keys, |table, key, address| {
        if omitted.is_empty() || !take_owner(omitted, key) {
            table.remove(key, address);
        }
        true
    });
}

fn take_owner(omitted: &mut BTreeMap<u64, u32>, key: u64) -> bool {
    let Entry::Occupied(mut owners) = omitted.entry(key) else { return false };
    *owners.get_mut() -= 1;
    if *owners.get() == 0 {
        owners.remove();
    }
    true
}

fn readmit(omitted: &mut BTreeMap<u64, u32>, table: &mut Table, capacity: usize) {
    while table.keys() <= capacity
        && let Some((&key, _)) = omitted.first_key_value()
        && table.each(&[key], |table, key, address| table.insert(key, address, true)) == 1
    {
        take_owner(omitted, key);
    }
}
