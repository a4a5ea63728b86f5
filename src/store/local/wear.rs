//! How many bytes all handles have written in the last day, so that a cache cannot wear a disk out.

use super::cell::Cell;
use crate::policy::TICK_NANOS;

/// The hour that is running, and the 24 before it.
const HOURS: u32 = 25;

/// Each hour's bytes and number. A damaged hour counts as nothing.
#[repr(C)]
pub struct Wear([Cell; HOURS as usize]);

pub fn default_limit(budget: u64) -> u64 {
    (2 * budget).max(100 << 30)
}

fn hour_at(ticks: u64) -> u32 {
    (ticks / (3_600_000_000_000 / TICK_NANOS)) as u32
}

impl Wear {
    pub fn in_last_day(&self, now: u64) -> u64 {
        let hours = self.0.iter().filter_map(|cell| cell.get().ok());
        hours
            .filter(|&(_, hour)| hour_at(now).wrapping_sub(hour) < HOURS)
            .map(|(bytes, _)| bytes)
            .fold(0, u64::saturating_add)
    }

    pub fn add(&self, now: u64, bytes: u64) {
        let (hour, cell) = (hour_at(now), &self.0[(hour_at(now) % HOURS) as usize]);
        let before = cell.get().ok().filter(|&(_, stored)| stored == hour).map_or(0, |(bytes, _)| bytes);
        cell.set(before.saturating_add(bytes), hour);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_count_for_a_whole_day_and_then_lapse() {
        let (wear, at) =
            (Wear(Default::default()), |hour: u64| (500_000 + hour) * 3_600_000_000_000 / TICK_NANOS);
        for (hour, bytes) in [(0, 1), (0, 2), (10, 4)] {
            wear.add(at(hour), bytes);
        }
        assert_eq!([10, 24, 25, 35].map(|hour| wear.in_last_day(at(hour))), [7, 7, 4, 0]);
        wear.add(at(25), 8);
        assert_eq!(wear.in_last_day(at(25)), 12);
    }
}
