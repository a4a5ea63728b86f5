//! A pair of numbers that knows when it has been damaged.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A derived structure disagrees with itself or with the entries, and must be rebuilt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

pub type Sound<T> = Result<T, Corrupt>;

pub fn require(condition: bool) -> Sound<()> {
    condition.then_some(()).ok_or(Corrupt)
}

/// Never 0, so zeroed memory is never valid.
pub fn check(wide: u64, narrow: u32) -> u32 {
    let fold = |a: u64, b: u64| {
        let product = u128::from(a) * u128::from(b);
        (product >> 64) as u64 ^ product as u64
    };
    let mixed = fold(fold(wide, 0x9e37_79b9_7f4a_7c15) ^ u64::from(narrow), 0xd6e8_feb8_6659_fd93);
    (mixed >> 32) as u32 | 1
}

/// Written under the writers' lock only.
#[repr(C)]
#[derive(Default)]
pub struct Cell([AtomicU64; 2]);

impl Cell {
    pub fn get(&self) -> Sound<(u64, u32)> {
        let (wide, rest) = (self.0[0].load(Relaxed), self.0[1].load(Relaxed));
        require((rest >> 32) as u32 == check(wide, rest as u32)).map(|()| (wide, rest as u32))
    }

    pub fn set(&self, wide: u64, narrow: u32) {
        self.0[0].store(wide, Relaxed);
        self.0[1].store(u64::from(check(wide, narrow)) << 32 | u64::from(narrow), Relaxed);
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|word| word.load(Relaxed) == 0)
    }

    /// Leaves an empty cell's page clean.
    pub fn clear(&self) {
        if !self.is_empty() {
            self.0.iter().for_each(|word| word.store(0, Relaxed));
        }
    }
}
