//! The copy engine. Every move gives the checksum of what it moved.
//!
//! An object is cut into stripes, which threads take in turn. Its checksum is the sum of a hash of
//! each stripe's number and CRC, so it does not depend on the threads or on how the bytes are scattered.

use std::{
    fs::File,
    io::{ErrorKind::UnexpectedEof, IoSlice, IoSliceMut},
    mem::MaybeUninit,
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
    codec::{Codec, Form},
    kernel::{Crc, finish_streaming},
};
use crate::{
    Error, Result,
    error::{ensure, error},
    op::{Control, Workers},
    sys,
};

/// Part of the stored format. A stripe fits in L2, so checking it after a read costs no memory traffic.
pub(super) const STRIPE_BYTES: u64 = 128 << 10;
/// Waking another thread pays off for a copy of this size.
const SHARE_FROM_BYTES: u64 = 1 << 20;
const BYTES_PER_THREAD: u64 = 256 << 10;
/// A thread takes this many stripes in a row, which keeps the processor's prefetcher going.
pub(super) const STRIPES_AT_ONCE: u64 = 8;
/// A smaller object is likely to be used from the cache, and does little harm there.
const STREAM_FROM_BYTES: u64 = 32 << 10;
/// Short runs are packed this many bytes at a time, which stay in the core's own cache.
const PACKED_BYTES: u64 = 32 << 10;

/// Where an object can be read from.
pub enum Source<'a> {
    Memory(Segments<'a>),
    File(&'a File, Runs),
    /// Bytes that have been checked already, and so get no checksum.
    Verified(&'a [u8]),
    /// A page that is encoded or decoded to this form as it is read. Only a coded one has a checksum.
    Converted(Segments<'a>, &'a Codec, Form),
}

impl Source<'_> {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(_, runs) => runs.len(),
            Self::Verified(bytes) => bytes.len() as u64,
            Self::Converted(_, codec, form) => codec.page_bytes(*form),
        }
    }

    /// Reads a stripe into `to`, which holds the object from `origin` on. Gives its share of the checksum.
    ///
    /// Safety: no other thread uses the stripe's place in `to`.
    pub(super) unsafe fn read_stripe(
        &self,
        index: u64,
        to: &Segments<'_>,
        origin: u64,
        control: &Control,
    ) -> Result<u64> {
        assert!(to.is_writable());
        hash_stripe(self.len(), index, control, |stripe, crc| match self {
            Self::File(file, from) => read_checked(crc, file, from, stripe, to, origin),
            Self::Memory(from) => {
                // SAFETY: by this function's contract.
                unsafe { copy_range(crc, from, stripe, to, origin) };
                Ok(())
            }
            Self::Verified(bytes) => {
                let start = bytes[stripe.start as usize..].as_ptr().cast_mut();
                // SAFETY: by this function's contract; a scatter only reads the stripe.
                unsafe { to.scatter(shifted(&stripe, origin), start, self.len() >= STREAM_FROM_BYTES) };
                finish_streaming();
                Ok(())
            }
            Self::Converted(from, codec, form) => {
                let streams = self.len() >= STREAM_FROM_BYTES;
                codec.convert(from, *form, stripe, |at, step| {
                    let (len, at) = (step.len() as u64, at - origin);
                    // SAFETY: by this function's contract; a scatter only reads the step.
                    unsafe {
                        match form {
                            Form::Coded => copy_runs(crc, &step.into(), 0..len, to, at, streams),
                            Form::Plain => to.scatter(at..at + len, step.as_ptr().cast_mut(), streams),
                        }
                    }
                });
                finish_streaming();
                Ok(())
            }
        })
    }
}

pub struct Copier {
    helpers: Workers,
}

impl Copier {
    /// `threads` counts the caller's.
    pub fn new(threads: usize) -> Self {
        Self { helpers: Workers::new("kvloft-copy", threads.saturating_sub(1)) }
    }

    /// Runs a job on a helper thread, if there is one to spare.
    pub(crate) fn offer(&self, job: impl FnOnce() + Send + 'static) {
        self.helpers.offer(job);
    }

    pub fn checksum(&self, bytes: &Segments<'_>, control: &Control) -> Result<u64> {
        self.each_stripe(bytes.len(), control, |stripe, crc| {
            add_range(crc, bytes, stripe);
            Ok(())
        })
    }

    /// Has `read` fill the bytes a stripe at a time, and sums each while it is still in the core's cache.
    #[cfg(feature = "valkey")]
    pub fn read_stream(
        to: &mut [u8],
        control: &Control,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<u64> {
        let len = to.len() as u64;
        to.chunks_mut(STRIPE_BYTES as usize).zip(0..).try_fold(0u64, |sum, (stripe, index)| {
            read(stripe)?;
            let hash = hash_stripe(len, index, control, |_, crc| {
                // SAFETY: the stripe is a slice.
                unsafe { crc.add(stripe) };
                Ok(())
            });
            Ok(sum.wrapping_add(hash?))
        })
    }

    pub fn copy(&self, from: &Segments<'_>, to: &mut Segments<'_>, control: &Control) -> Result<u64> {
        assert!(to.is_writable() && from.len() == to.len());
        self.each_stripe(from.len(), control, |stripe, crc| {
            // SAFETY: the destination is writable, and each stripe belongs to one thread.
            unsafe { copy_range(crc, from, stripe, to, 0) };
            Ok(())
        })
    }

    pub(crate) fn write_file(
        &self,
        from: &Segments<'_>,
        file: &File,
        to: &Runs,
        control: &Control,
    ) -> Result<u64> {
        self.each_stripe(from.len(), control, |stripe, crc| {
            let mut scratch = Vec::new();
            if from.has_short_runs(stripe.clone()) {
                scratch.resize((stripe.end - stripe.start) as usize, 0);
                // SAFETY: the scratch buffer has the stripe's size.
                unsafe { from.gather(stripe.clone(), scratch.as_mut_ptr()) };
            }
            let packed = Segments::from(&scratch[..]);
            let (from, origin) = if packed.is_empty() { (from, 0) } else { (&packed, stripe.start) };
            add_range(crc, from, shifted(&stripe, origin));
            to.pieces(stripe).try_for_each(|(range, offset)| {
                let range = shifted(&range, origin);
                // SAFETY: the list is on loan.
                let pieces = from.pieces(range).map(|(_, piece)| IoSlice::new(unsafe { &*piece }));
                sys::file::write_all_at(file, &mut pieces.collect::<SmallVec<[_; 2]>>(), offset)
                    .map_err(|cause| Error::io("write to the store", cause))
            })
        })
    }

    pub(crate) fn read_file(
        &self,
        file: &File,
        from: &Runs,
        to: &mut Segments<'_>,
        control: &Control,
    ) -> Result<u64> {
        assert!(to.is_writable() && from.len() == to.len());
        self.each_stripe(to.len(), control, |stripe, crc| read_checked(crc, file, from, stripe, to, 0))
    }

    pub(crate) fn checksum_file(&self, file: &File, from: &Runs, control: &Control) -> Result<u64> {
        self.each_stripe(from.len(), control, |stripe, crc| {
            let mut scratch = vec![0; (stripe.end - stripe.start) as usize];
            read_checked(crc, file, from, stripe.clone(), &Segments::from(&mut scratch[..]), stripe.start)
        })
    }

    fn each_stripe(
        &self,
        len: u64,
        control: &Control,
        work: impl Fn(Range<u64>, &mut Crc) -> Result<()> + Sync,
    ) -> Result<u64> {
        self.sum(len.div_ceil(STRIPE_BYTES), len, |index| hash_stripe(len, index, control, &work))
    }

    /// Shares out tasks that each move about `task_bytes`.
    pub(super) fn for_each(&self, tasks: u64, task_bytes: u64, work: impl Fn(u64) + Sync) -> Result<()> {
        let run = |index| {
            work(index);
            Ok(0)
        };
        self.sum(tasks, tasks * task_bytes, run).map(drop)
    }

    /// Adds up what `run` gives for each of the stripes, which have `len` bytes in all.
    pub(super) fn sum(&self, stripes: u64, len: u64, run: impl Fn(u64) -> Result<u64> + Sync) -> Result<u64> {
        let helpers = self.helpers.max_threads().min((len / BYTES_PER_THREAD).saturating_sub(1) as usize);
        let add_up =
            |mut range: Range<u64>| range.try_fold(0u64, |sum, index| Ok(sum.wrapping_add(run(index)?)));
        if helpers == 0 || len < SHARE_FROM_BYTES {
            return add_up(0..stripes);
        }
        let (next, done, sum) = (AtomicU64::new(0), AtomicU64::new(0), AtomicU64::new(0));
        let failure = Mutex::new(None);
        self.share(helpers, &|| {
            // Near the end they go one at a time, so that the threads finish together.
            let count = |first| {
                if stripes - first > 4 * STRIPES_AT_ONCE * helpers as u64 { STRIPES_AT_ONCE } else { 1 }
            };
            while let Ok(first) =
                next.fetch_update(Relaxed, Relaxed, |at| (at < stripes).then(|| at + count(at)))
            {
                match add_up(first..first + count(first)) {
                    Ok(hash) => {
                        sum.fetch_add(hash, Relaxed);
                        done.fetch_add(count(first), Relaxed);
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

fn hash_stripe(
    len: u64,
    index: u64,
    control: &Control,
    work: impl FnOnce(Range<u64>, &mut Crc) -> Result<()>,
) -> Result<u64> {
    control.check()?;
    let (stripe, mut crc) = (stripe_range(len, index), Crc::new());
    work(stripe.clone(), &mut crc)?;
    control.add_progress(stripe.end - stripe.start);
    Ok(share_of_checksum(crc, index))
}

/// A stripe's share of the checksum of bytes that stay where they are.
pub(super) fn sum_stripe(bytes: &Segments<'_>, index: u64) -> u64 {
    let mut crc = Crc::new();
    add_range(&mut crc, bytes, stripe_range(bytes.len(), index));
    share_of_checksum(crc, index)
}

fn stripe_range(len: u64, index: u64) -> Range<u64> {
    index * STRIPE_BYTES..len.min((index + 1) * STRIPE_BYTES)
}

fn share_of_checksum(crc: Crc, index: u64) -> u64 {
    xxh3_64_with_seed(&crc.finish().to_le_bytes(), index)
}

fn shifted(range: &Range<u64>, origin: u64) -> Range<u64> {
    range.start - origin..range.end - origin
}

/// Copies a range of an object into `to`, which holds the object from `origin` on.
///
/// Safety: `to` is writable, and no other thread uses that part of it.
unsafe fn copy_range(crc: &mut Crc, from: &Segments<'_>, range: Range<u64>, to: &Segments<'_>, origin: u64) {
    let (streams, place) = (from.len() >= STREAM_FROM_BYTES, shifted(&range, origin));
    let (gathers, scatters) = (from.has_short_runs(range.clone()), to.has_short_runs(place.clone()));
    if gathers || scatters {
        let mut buffer = MaybeUninit::<[u8; PACKED_BYTES as usize]>::uninit();
        for start in range.clone().step_by(PACKED_BYTES as usize) {
            let (step, buffer) = (start..range.end.min(start + PACKED_BYTES), buffer.as_mut_ptr().cast());
            let (place, mut packed) = (shifted(&step, origin), Segments::default());
            // SAFETY: the step fits the buffer, and is written there before it is read. The checksum is
            // taken on a side that has long runs, if there is one.
            unsafe {
                packed.push_raw(buffer, (step.end - start) as usize);
                match gathers {
                    true => from.gather(step, buffer),
                    false => copy_runs(crc, from, step, &packed, 0, false),
                }
                if gathers && scatters {
                    add_range(crc, &packed, 0..packed.len());
                }
                match scatters {
                    true => to.scatter(place, buffer, streams),
                    false => copy_runs(crc, &packed, 0..packed.len(), to, place.start, streams),
                }
            }
        }
    } else {
        // SAFETY: by this function's contract.
        unsafe { copy_runs(crc, from, range, to, place.start, streams) };
    }
    if streams {
        finish_streaming();
    }
}

/// Copies a range of `from` into `to` at `at`, a run at a time.
///
/// Safety: as `copy_range`.
unsafe fn copy_runs(
    crc: &mut Crc,
    from: &Segments<'_>,
    range: Range<u64>,
    to: &Segments<'_>,
    at: u64,
    streams: bool,
) {
    for (place, target) in to.pieces(at..at + (range.end - range.start)) {
        let start = range.start + (place.start - at);
        for (piece, source) in from.pieces(start..start + target.len() as u64) {
            // SAFETY: both lists are on loan, and the piece lies within `target`. If another process
            // reuses shared pages meanwhile, the caller discards what was read.
            unsafe {
                let target = target.cast::<u8>().add((piece.start - start) as usize);
                if streams { crc.stream(source, target) } else { crc.copy(source, target) }
            }
        }
    }
}

/// As `read_range`, and adds what was read to the checksum.
fn read_checked(
    crc: &mut Crc,
    file: &File,
    from: &Runs,
    range: Range<u64>,
    to: &Segments<'_>,
    origin: u64,
) -> Result<()> {
    let place = shifted(&range, origin);
    if !to.has_short_runs(place.clone()) {
        return read_range(file, from, range, to, origin).map(|()| add_range(crc, to, place));
    }
    let mut scratch = vec![0; (range.end - range.start) as usize];
    read_checked(crc, file, from, range.clone(), &Segments::from(&mut scratch[..]), range.start)?;
    // SAFETY: the scratch buffer has the range's size, and each stripe belongs to one thread.
    unsafe { to.scatter(place, scratch.as_mut_ptr(), false) };
    Ok(())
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
        let pieces = to.pieces(shifted(&range, origin));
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
