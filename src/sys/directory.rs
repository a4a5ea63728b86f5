//! A directory held by descriptor, so that every file comes from the same one even if it is replaced.

use std::{
    fs::{DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, FlockOperation, Mode, OFlags},
    io::Errno,
};

use super::fork::UninheritedFile;

/// Uninherited, or a child forked during a connect would keep the directory locked.
pub struct Directory(UninheritedFile);

const OPEN: OFlags = OFlags::CLOEXEC.union(OFlags::NOFOLLOW).union(OFlags::NONBLOCK);

impl Directory {
    /// Makes the directory if it is missing, for those whom `file_mode` lets read.
    pub fn create(path: &Path, file_mode: u32) -> io::Result<()> {
        if !path.is_dir() {
            let mode = file_mode | (file_mode & 0o444) >> 2;
            DirBuilder::new().recursive(true).mode(mode).create(path)?;
            // The umask must not undo a mode that was asked for.
            std::fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(())
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        UninheritedFile::open(|| File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path))
            .map(Self)
    }

    /// Replaces any lock that this descriptor holds. False if another is in the way.
    pub fn try_lock(&self, exclusive: bool) -> io::Result<bool> {
        use FlockOperation::{NonBlockingLockExclusive, NonBlockingLockShared};
        match fs::flock(&self.0, if exclusive { NonBlockingLockExclusive } else { NonBlockingLockShared }) {
            Err(Errno::WOULDBLOCK) => Ok(false),
            other => Ok(other.map(|()| true)?),
        }
    }

    /// Opens for reading and writing. `None` if there is no such file.
    pub fn file(&self, name: &str) -> io::Result<Option<File>> {
        match fs::openat(&self.0, name, OPEN | OFlags::RDWR, Mode::empty()) {
            Err(Errno::NOENT) => Ok(None),
            other => Ok(Some(other?.into())),
        }
    }

    /// A new empty file. Whoever has an old one of that name open keeps the old one.
    pub fn replace_file(&self, name: &str, mode: u32) -> io::Result<File> {
        self.remove(name)?;
        let mode = Mode::from_raw_mode(mode);
        let file = fs::openat(&self.0, name, OPEN | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, mode)?;
        fs::fchmod(&file, mode)?;
        Ok(file.into())
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        match fs::unlinkat(&self.0, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            other => Ok(other?),
        }
    }

    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(fs::renameat(&self.0, from, &self.0, to)?)
    }

    /// Makes the names as they are now outlast a power loss.
    pub fn sync(&self) -> io::Result<()> {
        Ok(fs::fsync(&self.0)?)
    }

    pub fn is_in_memory(&self) -> io::Result<bool> {
        Ok(fs::fstatfs(&self.0)?.f_type == libc::TMPFS_MAGIC)
    }

    /// `None` where the file system sets no limit.
    pub fn free_bytes(&self) -> io::Result<Option<u64>> {
        let about = fs::fstatvfs(&self.0)?;
        Ok((about.f_blocks > 0).then(|| about.f_bavail.saturating_mul(about.f_frsize)))
    }
}
