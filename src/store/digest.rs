//! Digests of large files, remembered in a store so that a restart need not read them again.

use std::{
    fs::File,
    io::{self, IoSliceMut, Read},
    path::Path,
    time::{Duration, SystemTime},
};

use super::{Batch, Item, Outcome, Store};
use crate::{
    Error, Result,
    error::{ensure, error},
    key::{Digest, Name},
    op::Control,
    sys::{self, file::Stamp},
};

const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 4096;
const READ_BYTES: u64 = 16 << 20;
/// A smaller file is read about as fast as it is sampled.
const REMEMBER_FROM_BYTES: u64 = 1 << 20;

/// The BLAKE3 hash of a file. It is refused if this process has only an older file of that path mapped,
/// because the digest would then describe bytes other than those in use.
pub fn digest_file(store: Option<&Store>, path: &Path, control: &Control) -> Result<Digest> {
    let failed = |cause| Error::io(format_args!("digest {path:?}"), cause);
    let real_path = path.canonicalize().map_err(failed)?;
    let mut mappings = sys::host::mapped_files().map_err(failed)?;
    mappings.retain(|mapping| mapping.path == real_path);
    ensure!(
        mappings.is_empty() || mappings.iter().any(|mapping| !mapping.replaced),
        Mismatch,
        "{path:?} was replaced after this process loaded it"
    );
    let file = sys::file::open_to_read(path).map_err(failed)?;
    ensure!(file.metadata().map_err(failed)?.is_file(), Invalid, "{path:?} is not a regular file");
    let stamp = Stamp::of(&file).map_err(failed)?;

    let store = store.filter(|_| stamp.size >= REMEMBER_FROM_BYTES && has_settled(&stamp));
    let name = store.map(|_| memo_name(&file, &stamp)).transpose().map_err(failed)?;
    // The memo only saves time, so a store that fails is passed over.
    let exchange = |batch, digest: &mut Digest| {
        let (store, name) = store.zip(name.as_ref())?;
        let mut items =
            [Item { priority: i8::MAX, ..Item::with_bytes(Name::new(name).ok()?, &mut digest[..]) }];
        store.run(batch, &mut items, &control.step(store.0.stack.timeout)).ok().map(|()| items[0].outcome)
    };
    let mut digest = Digest::default();
    if exchange(Batch::Get, &mut digest) == Some(Outcome::Done) {
        return Ok(digest);
    }
    // Writes through a mapping change the stamp only when they dirty a clean page. For a small file, which is
    // not remembered, the sync would be most of the cost.
    if stamp.size >= REMEMBER_FROM_BYTES {
        let _ = file.sync_data();
    }
    let mut hasher = blake3::Hasher::new();
    for _ in 0..stamp.size.div_ceil(READ_BYTES) {
        control.check()?;
        hasher.update_reader((&file).take(READ_BYTES)).map_err(failed)?;
    }
    let unchanged = hasher.count() == stamp.size && Stamp::of(&file).map_err(failed)? == stamp;
    ensure!(unchanged, Busy, "{path:?} changed while it was being read");
    digest = hasher.finalize().into();
    exchange(Batch::Put, &mut digest);
    Ok(digest)
}

/// The digest of the program or shared library that is loaded at `address`.
pub fn digest_loaded_binary(store: Option<&Store>, address: usize, control: &Control) -> Result<Digest> {
    let mappings = sys::host::mapped_files().map_err(|cause| Error::io("list the loaded binaries", cause))?;
    let binary = mappings.iter().find(|mapping| mapping.addresses.contains(&address));
    let binary = binary.ok_or_else(|| error!(Invalid, "no file is loaded at address {address:#x}"))?;
    ensure!(!binary.replaced, Mismatch, "{:?} was replaced after this process loaded it", binary.path);
    digest_file(store, &binary.path, control)
}

/// Whether any later write must change the stamp. One in the same tick of the file system's clock would not.
fn has_settled(stamp: &Stamp) -> bool {
    const FINE_TICK: Duration = Duration::from_millis(25);
    const COARSE_TICK: Duration = Duration::from_secs(3);
    /// Reproducible images give every file one made-up time, in 1970 or 1980.
    const YEAR_2001: Duration = Duration::from_secs(1_000_000_000);

    let since_1970 = stamp.changed.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let Ok(age) = stamp.changed.elapsed() else { return false };
    if since_1970.subsec_nanos() == 0 {
        return since_1970 > YEAR_2001 && age > COARSE_TICK;
    }
    std::thread::sleep(FINE_TICK.saturating_sub(age));
    true
}

/// Samples of the contents tell apart files on other machines or images whose stamps are alike.
fn memo_name(file: &File, stamp: &Stamp) -> io::Result<String> {
    let changed = stamp.changed.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
    let mut hasher = blake3::Hasher::new_derive_key("kvloft file stamp 1");
    for number in
        [stamp.device, stamp.inode, stamp.size, stamp.modified.0 as u64, stamp.modified.1 as u64, changed]
    {
        hasher.update(&number.to_le_bytes());
    }
    let mut sample = [0; SAMPLE_BYTES as usize];
    for index in 0..SAMPLES {
        let offset = (stamp.size - SAMPLE_BYTES) / (SAMPLES - 1) * index;
        sys::file::read_all_at(file, &mut [IoSliceMut::new(&mut sample)], offset)?;
        hasher.update(&sample);
    }
    Ok(format!("digest1/{}", hasher.finalize()))
}
