//! Copies and checksums in one pass over memory.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::ptr;

use crc_fast::{CrcAlgorithm, Digest};

pub const LINE_BYTES: usize = 64;
/// Every kernel's step divides this.
const FOLD_BYTES: usize = 256;
/// Below this, a kernel's start and finish cost more than it saves.
const FOLD_FROM_BYTES: usize = 1024;
/// Small enough that the checksum reads from L1 what was just copied.
const PORTABLE_STEP_BYTES: usize = 4096;

/// What a kernel does with the bytes that it reads.
const DISCARD: u8 = 0;
const STORE: u8 = 1;
/// With stores that pass the cache by, to a destination that is aligned to a line.
const STREAM: u8 = 2;

/// Reads a positive multiple of `FOLD_BYTES`, and gives a short message that takes a CRC in `state` to
/// where those bytes would have: the first bytes of `folded`, as many as it returns.
type Kernel =
    unsafe fn(from: *const u8, to: *mut u8, len: usize, state: u64, folded: &mut [u8; FOLD_BYTES]) -> usize;

/// Those that this processor can run, fastest first.
fn kernels<const MODE: u8>() -> impl Iterator<Item = Kernel> {
    #[cfg(target_arch = "x86_64")]
    return x86::kernels::<MODE>();
    #[cfg(not(target_arch = "x86_64"))]
    std::iter::empty()
}

/// Orders streaming stores before later ones.
pub fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}

/// CRC-64/NVMe.
pub struct Crc(Digest);

impl Crc {
    pub fn new() -> Self {
        Self(Digest::new(CrcAlgorithm::Crc64Nvme))
    }

    pub fn finish(self) -> u64 {
        self.0.finalize()
    }

    /// Safety: the bytes are readable.
    pub unsafe fn add(&mut self, bytes: *const [u8]) {
        // SAFETY: by this function's contract; nothing is written.
        unsafe { self.pass::<DISCARD>(bytes, ptr::null_mut(), kernels::<DISCARD>().next()) }
    }

    /// Safety: `from` is readable, as many bytes at `to` are writable, and the two do not overlap.
    pub unsafe fn copy(&mut self, from: *const [u8], to: *mut u8) {
        // SAFETY: by this function's contract.
        unsafe { self.pass::<STORE>(from, to, kernels::<STORE>().next()) }
    }

    /// As `copy`, with stores that pass the cache by. Call `finish_streaming` before others read.
    pub unsafe fn stream(&mut self, from: *const [u8], to: *mut u8) {
        // SAFETY: by this function's contract.
        unsafe { self.pass::<STREAM>(from, to, kernels::<STREAM>().next()) }
    }

    /// Safety: as `copy`, or as `add` for `DISCARD`; the processor can run the kernel.
    unsafe fn pass<const MODE: u8>(&mut self, from: *const [u8], to: *mut u8, kernel: Option<Kernel>) {
        let (len, from) = (from.len(), from.cast::<u8>());
        let mut done = 0;
        // SAFETY: the three parts tile the range, and the middle one is whole steps to aligned lines.
        unsafe {
            if let Some(kernel) = kernel.filter(|_| len >= FOLD_FROM_BYTES) {
                let head = to.addr().wrapping_neg() % LINE_BYTES;
                let (body, mut folded) = ((len - head) / FOLD_BYTES * FOLD_BYTES, [0; FOLD_BYTES]);
                self.portable::<MODE>(from, to, head);
                let count =
                    kernel(from.add(head), to.wrapping_add(head), body, self.0.get_state(), &mut folded);
                self.0.update(&folded[..count]);
                done = head + body;
            }
            self.portable::<MODE>(from.add(done), to.wrapping_add(done), len - done);
        }
    }

    /// Sums the copy, not the source, so that the checksum is of the bytes that were delivered.
    unsafe fn portable<const MODE: u8>(&mut self, from: *const u8, to: *mut u8, len: usize) {
        for start in (0..len).step_by(PORTABLE_STEP_BYTES) {
            let step = PORTABLE_STEP_BYTES.min(len - start);
            // SAFETY: the step lies in the ranges that `pass` was given.
            unsafe {
                let mut summed = from.add(start);
                if MODE != DISCARD {
                    ptr::copy_nonoverlapping(summed, to.add(start), step);
                    summed = to.add(start);
                }
                self.0.update(std::slice::from_raw_parts(summed, step));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_mode<const MODE: u8>() {
        let mut rng = fastrand::Rng::with_seed(MODE.into());
        let source: Vec<u8> = (0..20_000).map(|_| rng.u8(..)).collect();
        for kernel in kernels::<MODE>().map(Some).chain([None]) {
            for _ in 0..300 {
                let bytes = &source[rng.usize(..64)..rng.usize(64..source.len())];
                let (shift, cut) = (rng.usize(..64), rng.usize(..=bytes.len()));
                let (mut target, mut crc) = (vec![0; shift + bytes.len() + 64], Crc::new());
                for part in [0..cut, cut..bytes.len()] {
                    // SAFETY: the target has room for the part, and `kernels` checked the processor.
                    unsafe {
                        crc.pass::<MODE>(
                            &bytes[part.clone()],
                            target[shift + part.start..].as_mut_ptr(),
                            kernel,
                        )
                    };
                }
                finish_streaming();
                assert_eq!(crc.finish(), crc_fast::crc64_nvme(bytes));
                assert!(MODE == DISCARD || target == [&vec![0; shift], bytes, &[0; 64]].concat());
            }
        }
    }

    #[test]
    fn every_kernel_agrees_with_the_plain_crc() {
        check_mode::<DISCARD>();
        check_mode::<STORE>();
        check_mode::<STREAM>();
    }
}
