//! Facts about the machine and the process.

use std::{
    env,
    ffi::OsStr,
    fs, io,
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// Differs after every boot. Empty where `/proc` is hidden.
pub fn boot_id() -> Vec<u8> {
    fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))?;
    Ok(u64::from_le_bytes(bytes))
}

/// The kernel's release and the host's name.
pub fn kernel_and_name() -> String {
    let names = rustix::system::uname();
    format!("{} {}", names.release().to_string_lossy(), names.nodename().to_string_lossy())
}

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the handler stays mapped.
    unsafe { libc::atexit(handler) };
}

/// By the XDG base directory rules.
pub fn cache_directory() -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    named.or_else(|| Some(env::home_dir()?.join(".cache")))
}

pub fn path_from_bytes(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// A file that this process has mapped.
pub struct MappedFile {
    pub addresses: Range<usize>,
    pub path: PathBuf,
    /// The path now names another file, or none.
    pub replaced: bool,
}

pub fn mapped_files() -> io::Result<Vec<MappedFile>> {
    let parse = |line: &[u8]| {
        let (start, end) = str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.split_once('-')?;
        let path = &line[line.iter().position(|&byte| byte == b'/')?..];
        let deleted = path.strip_suffix(b" (deleted)");
        Some(MappedFile {
            addresses: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            path: path_from_bytes(deleted.unwrap_or(path)).to_owned(),
            replaced: deleted.is_some(),
        })
    };
    Ok(fs::read("/proc/self/maps")?.split(|&byte| byte == b'\n').filter_map(parse).collect())
}
