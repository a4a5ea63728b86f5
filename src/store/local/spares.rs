//! Private memory for objects that cannot be lent in place. Fresh pages cost more than reading an object from
//! the page cache, so the last few buffers are kept.

use std::{collections::VecDeque, io, ptr, sync::Arc};

use crate::sys::{map::Mapping, sync::Mutex};

/// A lease borrows one part and reads two ahead.
const MAX_BUFFERS: usize = 4;
const MAX_BYTES: usize = 64 << 20;
/// Sizes are rounded up to this, so that small objects of any size share their buffers.
const GRAIN_BYTES: usize = 64 << 10;

/// Oldest first. Whoever finds the lock taken does without.
#[derive(Default)]
pub struct Spares(Mutex<VecDeque<Mapping>>);

/// A buffer that holds whatever its last user left.
pub struct Lent {
    buffer: Option<Mapping>,
    home: Arc<Spares>,
}

impl Spares {
    pub fn lend(self: &Arc<Self>, len: usize) -> io::Result<Lent> {
        let len = len.next_multiple_of(GRAIN_BYTES);
        let spare = self.0.try_lock().and_then(|mut spares| {
            let fitting = spares.iter().rposition(|spare| (len..=2 * len).contains(&spare.len()))?;
            spares.remove(fitting)
        });
        Ok(Lent { buffer: Some(spare.map_or_else(|| Mapping::private(len), Ok)?), home: self.clone() })
    }
}

impl Lent {
    pub fn start(&self) -> *mut u8 {
        self.buffer.as_ref().map_or(ptr::null_mut(), Mapping::start)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(mut spares) = self.home.0.try_lock() else { return };
        spares.extend(self.buffer.take_if(|buffer| buffer.len() <= MAX_BYTES));
        while spares.len() > MAX_BUFFERS || spares.iter().map(Mapping::len).sum::<usize>() > MAX_BYTES {
            spares.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_has_one_user_at_a_time_and_few_are_kept() -> io::Result<()> {
        let spares = Arc::<Spares>::default();
        let kept = || Vec::from_iter(spares.0.lock().iter().map(|spare| spare.len() >> 20));
        let first = spares.lend(1 << 20)?.start();
        let (again, other) = (spares.lend(700_000)?, spares.lend(700_000)?);
        assert!(again.start() == first && other.start() != first && kept().is_empty());

        drop((again, other));
        drop([1, 3, 7, 20, 65].map(|mebibytes| spares.lend(mebibytes << 20)));
        assert_eq!(kept(), [1, 3, 7, 20]);
        drop(spares.lend(40 << 20)?);
        assert_eq!(kept(), [20, 40]);
        Ok(())
    }
}
