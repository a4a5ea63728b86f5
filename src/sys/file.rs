//! Files: space, vectored IO, byte locks and change stamps.

use std::{
    fs::File,
    io::{self, ErrorKind, IoSlice, IoSliceMut},
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, RawFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::Path,
    time::{Duration, SystemTime},
};

use rustix::{
    io::{preadv, pwritev, retry_on_intr},
    process::{Resource, getrlimit},
};

/// Gives a range its blocks now, so that a later write cannot find the file system full.
pub fn preallocate(file: &File, range: Range<u64>) -> io::Result<()> {
    loop {
        // SAFETY: the descriptor is open, and no memory is passed.
        match unsafe {
            libc::posix_fallocate(file.as_raw_fd(), range.start as _, (range.end - range.start) as _)
        } {
            0 => return Ok(()),
            libc::EINTR => {}
            code => return Err(io::Error::from_raw_os_error(code)),
        }
    }
}

/// An empty file that has no name.
pub fn nameless() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("kvloft", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

/// How many bytes of the file system a file takes.
pub fn allocated_bytes(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.blocks() * 512)
}

/// Writing past this size would kill the process with SIGXFSZ.
pub fn size_limit() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// The id of the user who owns a file, unless that is this process's user.
pub fn foreign_owner(file: &File) -> io::Result<Option<u32>> {
    Ok(Some(file.metadata()?.uid()).filter(|&owner| owner != rustix::process::geteuid().as_raw()))
}

/// Makes an empty file that only its owner may use, unless the path names something already.
#[cfg(feature = "records")]
pub fn create_private(path: &Path) -> io::Result<()> {
    match path.try_exists()? {
        true => Ok(()),
        false => File::options().append(true).create(true).mode(0o600).open(path).map(drop),
    }
}

#[cfg(feature = "records")]
pub fn make_private(path: &Path) -> io::Result<()> {
    match std::fs::metadata(path)?.mode() & 0o077 {
        0 => Ok(()),
        _ => Ok(rustix::fs::chmod(path, 0o600.into())?),
    }
}

/// Tells a file from its copies. A copy may get the inode of an original that was removed, but not its time
/// of birth, where the file system keeps one.
pub fn identity(file: &File) -> io::Result<u64> {
    let about = file.metadata()?;
    let born = about.created().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    Ok(about.ino() ^ (born.unwrap_or_default().as_nanos() as u64).rotate_left(32))
}

pub fn read_all_at(file: &File, mut buffers: &mut [IoSliceMut<'_>], mut offset: u64) -> io::Result<()> {
    while !buffers.is_empty() {
        let count = retry_on_intr(|| preadv(file, buffers, offset))?;
        if count == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        IoSliceMut::advance_slices(&mut buffers, count);
        offset += count as u64;
    }
    Ok(())
}

pub fn write_all_at(file: &File, mut buffers: &mut [IoSlice<'_>], mut offset: u64) -> io::Result<()> {
    while !buffers.is_empty() {
        let count = retry_on_intr(|| pwritev(file, buffers, offset))?;
        if count == 0 {
            return Err(ErrorKind::WriteZero.into());
        }
        IoSlice::advance_slices(&mut buffers, count);
        offset += count as u64;
    }
    Ok(())
}

/// Open-file-description locks belong to a descriptor, not a process id, so they work across PID
/// namespaces, and the kernel frees them when their holder dies.
fn byte_lock(file: impl AsFd, command: i32, kind: i32, offset: u64) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: offset as _,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and these commands take a `flock`.
    match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

/// False if another descriptor holds the byte.
pub fn try_lock_byte(file: impl AsFd, offset: u64) -> io::Result<bool> {
    match byte_lock(file, libc::F_OFD_SETLK, libc::F_WRLCK, offset) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
        other => other.map(|_| true),
    }
}

pub fn unlock_byte(file: impl AsFd, offset: u64) -> io::Result<()> {
    byte_lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, offset).map(drop)
}

/// Whether another descriptor holds the byte.
pub fn is_byte_locked(file: impl AsFd, offset: u64) -> io::Result<bool> {
    Ok(i32::from(byte_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, offset)?.l_type) != libc::F_UNLCK)
}

/// Opens for reading without waiting, as a FIFO would make us.
pub fn open_to_read(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// A descriptor of our own for a file that the caller has open.
pub fn duplicate(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: no memory is passed, and the new descriptor has no other owner.
    match unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: as above.
        own => Ok(unsafe { File::from_raw_fd(own) }),
    }
}

/// Linux ignores the offset of a write to such a file.
pub fn appends(file: &File) -> io::Result<bool> {
    Ok(rustix::fs::fcntl_getfl(file)?.contains(rustix::fs::OFlags::APPEND))
}

/// What the kernel changes whenever a file's contents do. No call can set `changed` back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub modified: (i64, i64),
    pub changed: SystemTime,
}

impl Stamp {
    pub fn of(file: &File) -> io::Result<Self> {
        let about = file.metadata()?;
        Ok(Self {
            device: about.dev(),
            inode: about.ino(),
            size: about.size(),
            modified: (about.mtime(), about.mtime_nsec()),
            changed: SystemTime::UNIX_EPOCH
                + Duration::new(about.ctime().max(0) as u64, about.ctime_nsec() as u32),
        })
    }
}
