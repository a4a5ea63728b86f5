//! Packs and unpacks rows of short runs, where a call to `memcpy` would cost more than the bytes.

use std::ptr;

use super::{kernel::LINE_BYTES, layout::Row};
use crate::sys::prefetch::prefetch;

/// Scattered runs defeat the processor's own prefetcher, so the lesser of these is asked for ahead.
const RUNS_AHEAD: usize = 16;
const BYTES_AHEAD: usize = 2560;
/// Such a run is worth streaming even if its two ends cannot be.
const LONG_RUN_BYTES: u64 = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From a row's runs to packed bytes.
    Gather = 0,
    Scatter = 1,
}

/// Calls `work` with each run's address and that of its packed bytes.
#[inline(always)]
fn each_run(row: Row, run_bytes: usize, packed: *mut u8, work: impl Fn(*mut u8, *mut u8)) {
    let first = ptr::with_exposed_provenance_mut::<u8>(row.address as usize);
    for index in 0..row.count as usize {
        work(first.wrapping_add(index * row.stride as usize), packed.wrapping_add(index * run_bytes));
    }
}

/// With a constant `run_bytes` the copy becomes a few moves.
#[inline(always)]
unsafe fn move_runs(row: Row, run_bytes: usize, packed: *mut u8, direction: Direction) {
    let ahead = (BYTES_AHEAD / run_bytes).min(RUNS_AHEAD);
    let prefetched = if (1..row.count as usize).contains(&ahead) { run_bytes } else { 0 };
    each_run(row, run_bytes, packed, |run, packed| {
        let later = run.wrapping_add(ahead.wrapping_mul(row.stride as usize));
        (0..prefetched).step_by(LINE_BYTES).for_each(|line| prefetch(later.wrapping_add(line)));
        let (from, to) = if direction == Direction::Gather { (run, packed) } else { (packed, run) };
        // SAFETY: by `move_row`'s contract.
        unsafe { ptr::copy_nonoverlapping(from, to, run_bytes) };
    });
}

/// Safety: the row is host memory, `packed` has as many bytes, the two do not overlap, and the
/// destination is writable.
pub unsafe fn move_row(row: Row, packed: *mut u8, direction: Direction) {
    macro_rules! by_size {
        ($($size:literal)*) => {
            match row.run_bytes {
                $($size => move_runs(row, $size, packed, direction),)*
                size => move_runs(row, size as usize, packed, direction),
            }
        };
    }
    // SAFETY: by this function's contract.
    unsafe { by_size!(1 2 4 8 16 32 64 128 256) }
}

/// Scatters, past the cache if the runs are whole lines or long. Call `finish_streaming` before others read.
///
/// Safety: as `move_row`.
pub unsafe fn stream_row(row: Row, packed: *mut u8) {
    let size = row.run_bytes as usize;
    if row.run_bytes >= LONG_RUN_BYTES {
        // SAFETY: by this function's contract; the three parts tile the run, and the middle is aligned lines.
        each_run(row, size, packed, |run, packed| unsafe {
            let head = run.addr().wrapping_neg() % LINE_BYTES;
            let tail = size - (size - head) % LINE_BYTES;
            ptr::copy_nonoverlapping(packed, run, head);
            arch::stream_long(packed.add(head), run.add(head), tail - head);
            ptr::copy_nonoverlapping(packed.add(tail), run.add(tail), size - tail);
        });
    } else if (row.address | row.stride | row.run_bytes).is_multiple_of(LINE_BYTES as u64) {
        // SAFETY: by this function's contract, and each run is whole aligned lines.
        each_run(row, size, packed, |run, packed| unsafe { arch::stream(packed, run, size) });
    } else {
        // SAFETY: by this function's contract.
        unsafe { move_row(row, packed, Direction::Scatter) };
    }
}

/// SSE2 is on every x86-64 processor, so it can be inlined.
#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::x86_64::*;

    /// Safety: as `copy_nonoverlapping`, of whole lines to an aligned destination.
    pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
        for offset in (0..len).step_by(16) {
            // SAFETY: by this function's contract.
            unsafe { _mm_stream_si128(to.add(offset).cast(), _mm_loadu_si128(from.add(offset).cast())) };
        }
    }

    /// As `stream`, for a run that is long enough to pay for a call. Wider stores gain a tenth, and so does
    /// taking its four quarters in turn, which keeps more reads in flight.
    pub unsafe fn stream_long(from: *const u8, to: *mut u8, len: usize) {
        #[target_feature(enable = "avx")]
        unsafe fn wide(from: *const u8, to: *mut u8, len: usize) {
            const TURN_BYTES: usize = 256;
            const QUARTERS_FROM_BYTES: usize = 24 << 10;
            // SAFETY: by `stream`'s contract.
            let vector = |at| unsafe {
                _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()))
            };
            let quarter = if len < QUARTERS_FROM_BYTES { 0 } else { len / (4 * TURN_BYTES) * TURN_BYTES };
            for turn in 0..quarter / TURN_BYTES {
                for start in [0, 1, 2, 3].map(|index| index * quarter + turn * TURN_BYTES) {
                    for index in 0..TURN_BYTES / 32 {
                        vector(start + index * 32);
                    }
                }
            }
            for index in quarter / 8..len / 32 {
                vector(index * 32);
            }
        }
        // SAFETY: by this function's contract, and the processor has what is used.
        unsafe { if is_x86_feature_detected!("avx") { wide(from, to, len) } else { stream(from, to, len) } }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod arch {
    pub use std::ptr::{copy_nonoverlapping as stream, copy_nonoverlapping as stream_long};
}
