//! Makes and opens a store's three files.

use std::{
    fs::File,
    io::{self, Read, Write},
    time::Duration,
};

use bytesize::ByteSize;

use super::{
    format::{DEFAULT_BUDGET, Format, PAGE_BYTES},
    table::Table,
};
use crate::{
    Error, Result,
    error::{ensure, error},
    op::Control,
    store::url::LocalUrl,
    sys::{
        self,
        directory::Directory,
        fork::UninheritedFile,
        map::{Access, HUGE_PAGE_BYTES, Mapping},
    },
};

/// Written last, so a store without it is one whose making was cut short.
const FORMAT: &str = "kvloft.format";
const FORMAT_DRAFT: &str = "kvloft.format.new";
const TABLE: &str = "kvloft.table";
const ARENA: &str = "kvloft.arena";
const PRIVATE: u32 = 0o600;

pub struct Files {
    pub format: Format,
    pub table: File,
    /// The table again, for locks. A mapping would keep them alive in a forked child.
    pub locks: UninheritedFile,
    pub arena: File,
    pub in_memory: bool,
    /// A file was missing or of the wrong length, and has been put right.
    pub mended: bool,
    /// This call made them.
    pub is_new: bool,
}

struct Opener<'a> {
    directory: Directory,
    url: &'a LocalUrl,
    in_memory: bool,
    control: &'a Control,
}

fn no_store() -> Error {
    error!(Invalid, "there is no store here; add ?size=… to the URL to make one")
}

pub fn open(url: &LocalUrl, may_create: bool, control: &Control) -> Result<Files> {
    if may_create {
        // A refused size must not leave a directory behind.
        Format::plan(
            url.size.unwrap_or(DEFAULT_BUDGET),
            url.objects.filter(|_| url.size.is_some()),
            PAGE_BYTES,
            0,
        )?;
        Directory::create(&url.path, url.mode.unwrap_or(PRIVATE))
            .map_err(|cause| Error::io("make the directory", cause))?;
    }
    let directory = Directory::open(&url.path).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => no_store(),
        _ => Error::io("open the directory", cause),
    })?;
    let in_memory = directory.is_in_memory().map_err(|cause| Error::io("examine the file system", cause))?;
    let opener = Opener { directory, url, in_memory, control };

    opener.lock(false)?;
    if let Some(format) = opener.read_format()?
        && let Some(files) = opener.open_whole(format)?
    {
        return Ok(files);
    }
    opener.lock(true)?;
    match opener.read_format()? {
        Some(format) => opener.mend(format),
        None if may_create => opener.create(),
        None => Err(no_store()),
    }
}

impl Opener<'_> {
    fn lock(&self, exclusive: bool) -> Result<()> {
        while !self.directory.try_lock(exclusive).map_err(|cause| Error::io("lock the directory", cause))? {
            let left =
                self.control.check().map_err(|_| error!(Busy, "another process is still setting it up"))?;
            std::thread::sleep(left.min(Duration::from_millis(2)));
        }
        Ok(())
    }

    fn file(&self, name: &str) -> Result<Option<File>> {
        let failed = |cause| Error::io(format_args!("open {name}"), cause);
        let Some(file) = self.directory.file(name).map_err(failed)? else { return Ok(None) };
        // In a directory such as /dev/shm anyone could have put it there, to read or poison our state.
        match sys::file::foreign_owner(&file).map_err(failed)? {
            Some(owner) if self.url.mode.is_none() => Err(error!(
                Mismatch,
                "{name} belongs to user {owner}; add mode=0660 to the URL to trust that user"
            )),
            _ => Ok(Some(file)),
        }
    }

    fn new_file(&self, name: &str) -> Result<File> {
        let mode = self.url.mode.unwrap_or(PRIVATE);
        self.directory
            .replace_file(name, mode)
            .map_err(|cause| Error::io(format_args!("create {name}"), cause))
    }

    fn read_format(&self) -> Result<Option<Format>> {
        let Some(file) = self.file(FORMAT)? else { return Ok(None) };
        let mut bytes = Vec::new();
        let read = file.take(Format::ENCODED_BYTES as u64 + 1).read_to_end(&mut bytes);
        read.map_err(|cause| Error::io(format_args!("read {FORMAT}"), cause))?;
        let format = Format::decode(&bytes)?;
        let advice = "leave the option out, or remove the directory once nothing uses it and connect again";
        if let Some(size) = self.url.size.filter(|&size| size != format.budget) {
            let (made, asked) = (format.budget, ByteSize(size));
            return Err(error!(
                Mismatch,
                "it was made with size={made} ({}), not {asked}; {advice}",
                ByteSize(made)
            ));
        }
        if let Some(objects) = self.url.objects.filter(|&objects| objects != format.entries.into()) {
            return Err(error!(
                Mismatch,
                "it was made with objects={}, not {objects}; {advice}", format.entries
            ));
        }
        check_size_limit(&format)?;
        Ok(Some(format))
    }

    /// `None` if a file needs mending.
    fn open_whole(&self, format: Format) -> Result<Option<Files>> {
        let (Some(table), Some(arena)) = (self.file(TABLE)?, self.file(ARENA)?) else { return Ok(None) };
        let is_whole = |file: &File, len| {
            // A hole in a mapped file would be a SIGBUS once the file system is full.
            file.metadata().is_ok_and(|about| about.len() == len)
                && sys::file::allocated_bytes(file).is_ok_and(|bytes| bytes >= len)
        };
        let whole = is_whole(&table, format.table_bytes()) && is_whole(&arena, format.arena_bytes());
        whole.then(|| self.finish(format, table, arena, false)).transpose()
    }

    fn finish(&self, format: Format, table: File, arena: File, mended: bool) -> Result<Files> {
        let locks =
            UninheritedFile::open(|| self.directory.file(TABLE)?.ok_or(io::ErrorKind::NotFound.into()))
                .map_err(|cause| Error::io(format_args!("open {TABLE}"), cause))?;
        Ok(Files { format, table, locks, arena, in_memory: self.in_memory, mended, is_new: false })
    }

    fn mend(&self, format: Format) -> Result<Files> {
        // Two tables must never share an arena, and someone may still have the lost file open.
        let (table, arena) = match (self.file(TABLE)?, self.file(ARENA)?) {
            (Some(table), Some(arena)) => (table, arena),
            _ => {
                let pair = self.new_pair()?;
                // The old table would not know of later purges.
                self.directory.sync().map_err(|cause| Error::io("save the new files' names", cause))?;
                pair
            }
        };
        let has_length = |file: &File, len| file.metadata().is_ok_and(|about| about.len() == len);
        let mended = !has_length(&table, format.table_bytes()) || !has_length(&arena, format.arena_bytes());
        self.allocate(&format, &table, &arena)?;
        self.finish(format, table, arena, mended)
    }

    fn new_pair(&self) -> Result<(File, File)> {
        self.directory.remove(ARENA).map_err(|cause| Error::io(format_args!("remove {ARENA}"), cause))?;
        Ok((self.new_file(TABLE)?, self.new_file(ARENA)?))
    }

    fn create(&self) -> Result<Files> {
        let seed = sys::host::random().map_err(|cause| Error::io("get random bytes", cause))?;
        // tmpfs hands out whole pages, which on aarch64 may be of 16 or 64 KiB.
        let unit = if self.in_memory { sys::map::page_bytes() } else { PAGE_BYTES };
        let format = Format::plan(self.url.size.unwrap_or(DEFAULT_BUDGET), self.url.objects, unit, seed)?;
        check_size_limit(&format)?;
        let made = self.new_pair().and_then(|(table, arena)| {
            self.allocate(&format, &table, &arena)?;
            Table::map(&table, format)?.set_high_water(0);
            let mut draft = self.new_file(FORMAT_DRAFT)?;
            (draft.write_all(&format.encode()).and_then(|()| draft.sync_data()))
                .and_then(|()| self.directory.rename(FORMAT_DRAFT, FORMAT))
                .map_err(|cause| Error::io(format_args!("write {FORMAT}"), cause))?;
            Ok((table, arena))
        });
        let (table, arena) = made.inspect_err(|_| {
            for name in [TABLE, ARENA, FORMAT_DRAFT] {
                let _ = self.directory.remove(name);
            }
        })?;
        self.finish(format, table, arena, false).map(|files| Files { is_new: true, ..files })
    }

    fn allocate(&self, format: &Format, table: &File, arena: &File) -> Result<()> {
        let failed = |cause| Error::io(format_args!("set aside {}", ByteSize(format.budget)), cause);
        let files = [(table, format.table_bytes()), (arena, format.arena_bytes())];
        let mut needed = 0;
        for (file, len) in files {
            needed += len.saturating_sub(sys::file::allocated_bytes(file).map_err(failed)?);
        }
        // Asking first keeps us from filling a disk that others are writing to, only to give it back.
        if let Some(free) = self.directory.free_bytes().map_err(failed)?.filter(|&free| free < needed) {
            let (needed, free) = (ByteSize(needed), ByteSize(free));
            return Err(error!(NoSpace, "no space: it needs {needed}, and the file system has {free} free"));
        }
        for (file, len) in files {
            file.set_len(len).map_err(failed)?;
            if !self.in_memory {
                sys::file::preallocate(file, 0..len).map_err(failed)?;
                continue;
            }
            // Taking the page faults now keeps them out of every later put.
            let mapping = Mapping::whole(file, len, Access::ReadWrite).map_err(failed)?;
            for start in (0..mapping.len()).step_by(HUGE_PAGE_BYTES) {
                self.control.check()?;
                let end = mapping.len().min(start + HUGE_PAGE_BYTES);
                mapping.make_huge(start);
                sys::file::preallocate(file, start as u64..end as u64).map_err(failed)?;
                mapping.fault_in(start..end);
            }
        }
        Ok(())
    }
}

fn check_size_limit(format: &Format) -> Result<()> {
    let limit = sys::file::size_limit();
    ensure!(
        format.arena_bytes().max(format.table_bytes()) <= limit,
        Limit,
        "it is larger than this process's file size limit (ulimit -f) of {}",
        ByteSize(limit)
    );
    Ok(())
}
