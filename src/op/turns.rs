//! Lets one caller at a time do a piece of work, so that the others find it done.

use std::{hash::Hash, sync::Arc};

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashSet;

use super::Control;
use crate::Result;

pub(crate) struct Turns<K> {
    taken: Mutex<FxHashSet<K>>,
    ended: Condvar,
}

/// It ends when it is dropped.
pub(crate) struct Turn<K: Copy + Eq + Hash> {
    turns: Arc<Turns<K>>,
    pub key: K,
}

impl<K: Copy + Eq + Hash> Turns<K> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { taken: Mutex::default(), ended: Condvar::new() })
    }

    pub fn try_take(self: &Arc<Self>, key: K) -> Option<Turn<K>> {
        self.taken.lock().insert(key).then(|| Turn { turns: self.clone(), key })
    }

    pub fn take(self: &Arc<Self>, key: K, control: &Control) -> Result<Turn<K>> {
        let mut taken = self.taken.lock();
        while !taken.insert(key) {
            self.ended.wait_for(&mut taken, control.next_wait()?);
        }
        Ok(Turn { turns: self.clone(), key })
    }
}

impl<K: Copy + Eq + Hash> Drop for Turn<K> {
    fn drop(&mut self) {
        self.turns.taken.lock().remove(&self.key);
        self.turns.ended.notify_all();
    }
}
