//! The copy engine. Every move gives the checksum of what it moved.
//!
//! An object is cut into stripes, which threads take in turn. Its checksum is the sum of a hash of
//! each stripe's number and CRC, so it does not depend on the threads or on how the bytes are scattered.

use std::{
    fs::File,
    io::{ErrorKind::UnexpectedEof, IoSlice, IoSliceMut},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Runs, Segments,
    kernel::{Crc, finish_streaming},
};
use crate::{
    Error, Result,
    error::{ensure, error},
    op::{Control, Workers},
    sys,
};

/// Part of the stored format. A stripe fits in L2, so checking it after a read costs no memory traffic.
const STRIPE_BYTES: u64 = 128 << 10;
/// Another thread pays off for this many bytes each.
const BYTES_PER_THREAD: u64 = 512 << 10;
/// A smaller object is likely to be used from the cache, and does little harm there.
const STREAM_FROM_BYTES: u64 = 32 << 10;

pub struct Copier {
    helpers: Workers,
}

impl Copier {
    /// `threads` counts the caller's.
    pub fn new(threads: usize) -> Self {
        Self { helpers: Workers::new("kvloft-copy", threads - 1) }
    }

    /// Runs a job on a helper thread, if there is one to spare.
    pub fn offer(&self, job: impl FnOnce() + Send + 'static) {
        self.helpers.offer(job);
    }

    pub fn checksum(&self, bytes: &Segments<'_>, control: &Control) -> Result<u64> {
        self.each_stripe(bytes.len(), control, |stripe, crc| {
            add_range(crc, bytes, stripe);
            Ok(())
        })
    }

    pub fn copy(&self, from: &Segments<'_>, to: &mut Segments<'_>, control: &Control) -> Result<u64> {
        assert!(to.is_writable() && from.len() == to.len());
        let streams = from.len() >= STREAM_FROM_BYTES;
        self.each_stripe(from.len(), control, |stripe, crc| {
            for (range, target) in to.pieces(stripe) {
                for (piece, source) in from.pieces(range.clone()) {
                    // SAFETY: both lists are on loan, and the piece lies within `target`. If another
                    // process reuses shared pages meanwhile, the caller discards what was read.
                    unsafe {
                        let target = target.cast::<u8>().add((piece.start - range.start) as usize);
                        if streams { crc.stream(source, target) } else { crc.copy(source, target) }
                    }
                }
            }
            if streams {
                finish_streaming();
            }
            Ok(())
        })
    }

    pub fn write_file(&self, from: &Segments<'_>, file: &File, to: &Runs, control: &Control) -> Result<u64> {
        self.each_stripe(from.len(), control, |stripe, crc| {
            add_range(crc, from, stripe.clone());
            to.pieces(stripe).try_for_each(|(range, offset)| {
                // SAFETY: the list is on loan.
                let pieces = from.pieces(range).map(|(_, piece)| IoSlice::new(unsafe { &*piece }));
                sys::file::write_all_at(file, &mut pieces.collect::<SmallVec<[_; 2]>>(), offset)
                    .map_err(|cause| Error::io("write to the store", cause))
            })
        })
    }

    pub fn read_file(
        &self,
        file: &File,
        from: &Runs,
        to: &mut Segments<'_>,
        control: &Control,
    ) -> Result<u64> {
        assert!(to.is_writable() && from.len() == to.len());
        self.each_stripe(to.len(), control, |stripe, crc| {
            read_range(file, from, stripe.clone(), to, 0)?;
            add_range(crc, to, stripe);
            Ok(())
        })
    }

    pub fn checksum_file(&self, file: &File, from: &Runs, control: &Control) -> Result<u64> {
        self.each_stripe(from.len(), control, |stripe, crc| {
            let mut scratch = vec![0; (stripe.end - stripe.start) as usize];
            let scratch = Segments::from(&mut scratch[..]);
            read_range(file, from, stripe.clone(), &scratch, stripe.start)?;
            add_range(crc, &scratch, 0..scratch.len());
            Ok(())
        })
    }

    fn each_stripe(
        &self,
        len: u64,
        control: &Control,
        work: impl Fn(Range<u64>, &mut Crc) -> Result<()> + Sync,
    ) -> Result<u64> {
        let stripes = len.div_ceil(STRIPE_BYTES);
        let run = |index: u64| {
            control.check()?;
            let stripe = index * STRIPE_BYTES..len.min((index + 1) * STRIPE_BYTES);
            let mut crc = Crc::new();
            work(stripe.clone(), &mut crc)?;
            control.add_progress(stripe.end - stripe.start);
            Ok(xxh3_64_with_seed(&crc.finish().to_le_bytes(), index))
        };
        let helpers = self.helpers.max_threads().min((len / BYTES_PER_THREAD).saturating_sub(1) as usize);
        if helpers == 0 {
            return (0..stripes).try_fold(0u64, |sum, index| Ok(sum.wrapping_add(run(index)?)));
        }
        let (next, done, sum) = (AtomicU64::new(0), AtomicU64::new(0), AtomicU64::new(0));
        let failure = Mutex::new(None);
        self.share(helpers, &|| {
            while let Some(index) = Some(next.fetch_add(1, Relaxed)).filter(|&index| index < stripes) {
                match run(index) {
                    Ok(hash) => {
                        sum.fetch_add(hash, Relaxed);
                        done.fetch_add(1, Relaxed);
                    }
                    Err(error) => {
                        next.store(stripes, Relaxed);
                        *failure.lock() = Some(error);
                    }
                }
            }
        });
        failure.into_inner().map_or(Ok(()), Err)?;
        ensure!(done.into_inner() == stripes, Internal, "a copying thread failed");
        Ok(sum.into_inner())
    }

    /// Runs `work` here and on helpers. It does not wait for a helper that has not started.
    fn share(&self, helpers: usize, work: &(dyn Fn() + Sync)) {
        type Work = &'static (dyn Fn() + Sync);
        struct Invitation(Arc<RwLock<Option<Work>>>);
        impl Drop for Invitation {
            fn drop(&mut self) {
                // A helper is at most a stripe behind, which is less than a sleep and a wake.
                let quick = (0..2000).find_map(|_| {
                    self.0.try_write().or_else(|| {
                        std::hint::spin_loop();
                        None
                    })
                });
                *quick.unwrap_or_else(|| self.0.write()) = None;
            }
        }
        // SAFETY: helpers use the reference only under the read lock, and the invitation withdraws it
        // under the write lock before this function returns or unwinds.
        let erased = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), Work>(work) };
        let invitation = Invitation(Arc::new(RwLock::new(Some(erased))));
        for _ in 0..helpers {
            let invited = invitation.0.clone();
            self.helpers.offer(move || {
                if let Some(work) = *invited.read() {
                    work();
                }
            });
        }
        work();
    }
}

fn add_range(crc: &mut Crc, bytes: &Segments<'_>, range: Range<u64>) {
    for (_, piece) in bytes.pieces(range) {
        // SAFETY: the list is on loan.
        unsafe { crc.add(piece) };
    }
}

/// Reads a range of an object into `to`, which is writable and holds the object from `origin` on.
fn read_range(file: &File, from: &Runs, range: Range<u64>, to: &Segments<'_>, origin: u64) -> Result<()> {
    from.pieces(range).try_for_each(|(range, offset)| {
        let pieces = to.pieces(range.start - origin..range.end - origin);
        // SAFETY: the list is on loan, and each stripe belongs to one thread.
        let pieces = pieces.map(|(_, piece)| IoSliceMut::new(unsafe { &mut *piece }));
        sys::file::read_all_at(file, &mut pieces.collect::<SmallVec<[_; 2]>>(), offset).map_err(|cause| {
            match cause.kind() {
                UnexpectedEof => error!(Damaged, "the store's arena has been cut short"),
                _ => Error::io("read from the store", cause),
            }
        })
    })
}
