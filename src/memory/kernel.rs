//! Copies and checksums in one pass over memory.

use std::{ptr, slice};

use crc_fast::{CrcAlgorithm, Digest};

/// Small enough that the checksum reads from L1 while the stores drain.
const STEP_BYTES: usize = 2048;
const LINE_BYTES: usize = 64;

/// CRC-64/NVMe.
pub struct Crc(Digest);

impl Crc {
    pub fn new() -> Self {
        Self(Digest::new(CrcAlgorithm::Crc64Nvme))
    }

    /// Safety: the bytes are readable.
    pub unsafe fn add(&mut self, bytes: *const [u8]) {
        // SAFETY: by this function's contract.
        self.0.update(unsafe { &*bytes });
    }

    pub fn finish(self) -> u64 {
        self.0.finalize()
    }

    /// Safety: `from` is readable, as many bytes at `to` are writable, and the two do not overlap.
    pub unsafe fn copy(&mut self, from: *const [u8], to: *mut u8) {
        // SAFETY: by this function's contract.
        unsafe {
            ptr::copy_nonoverlapping(from.cast(), to, from.len());
            self.add(ptr::slice_from_raw_parts(to, from.len()));
        }
    }

    /// As `copy`, with stores that pass the cache by. Call `finish_streaming` before others read.
    pub unsafe fn stream(&mut self, from: *const [u8], to: *mut u8) {
        let (len, from) = (from.len(), from.cast::<u8>());
        let head = to.align_offset(LINE_BYTES).min(len);
        let tail = head + (len - head) / LINE_BYTES * LINE_BYTES;
        let store_lines = arch::line_streamer();
        // SAFETY: the three parts tile the range, and the middle one is whole aligned lines.
        unsafe {
            self.copy(ptr::slice_from_raw_parts(from, head), to);
            for start in (head..tail).step_by(STEP_BYTES) {
                let step = STEP_BYTES.min(tail - start);
                store_lines(from.add(start), to.add(start), step);
                self.0.update(slice::from_raw_parts(from.add(start), step));
            }
            self.copy(ptr::slice_from_raw_parts(from.add(tail), len - tail), to.add(tail));
        }
    }
}

pub use arch::finish_streaming;

/// Copies whole lines to an aligned destination.
type LineStreamer = unsafe fn(from: *const u8, to: *mut u8, len: usize);

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::x86_64::*;

    macro_rules! streamer {
        ($name:ident, $feature:literal, $width:literal, $load:ident, $store:ident) => {
            #[target_feature(enable = $feature)]
            pub(super) unsafe fn $name(from: *const u8, to: *mut u8, len: usize) {
                for offset in (0..len).step_by($width) {
                    // SAFETY: the caller passes whole lines, and an aligned destination.
                    unsafe { $store(to.add(offset).cast(), $load(from.add(offset).cast())) };
                }
            }
        };
    }

    streamer!(stream_avx512, "avx512f", 64, _mm512_loadu_si512, _mm512_stream_si512);
    streamer!(stream_avx, "avx", 32, _mm256_loadu_si256, _mm256_stream_si256);
    streamer!(stream_sse2, "sse2", 16, _mm_loadu_si128, _mm_stream_si128);

    pub fn line_streamer() -> super::LineStreamer {
        if is_x86_feature_detected!("avx512f") {
            stream_avx512
        } else if is_x86_feature_detected!("avx") {
            stream_avx
        } else {
            stream_sse2
        }
    }

    /// Orders streaming stores before later ones.
    pub fn finish_streaming() {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_sfence() };
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod arch {
    pub fn line_streamer() -> super::LineStreamer {
        std::ptr::copy_nonoverlapping::<u8>
    }

    pub fn finish_streaming() {}
}
