//! `put` and `get`.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, IsTerminal, Read, Seek, Write},
    os::fd::AsFd,
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use clap::Args;
use kvloft::{
    key::Name,
    store::{Batch, Item, Outcome, Store},
};

use crate::{
    Target, Verdict,
    progress::{Measure, watch, watch_call},
};

/// A stream is read into memory, and only a server knows how much it would take.
const MAX_STREAMED_BYTES: u64 = 1 << 30;
/// How much is read or written between two moves of the progress bar.
const STRIDE_BYTES: usize = 8 << 20;

#[derive(Args)]
pub struct Put {
    #[command(flatten)]
    target: Target,
    name: OsString,
    /// "-" is stdin
    file: PathBuf,
}

impl Put {
    pub fn run(self) -> Result<Verdict> {
        let mut item = Item::new(Name::new(self.name.as_encoded_bytes())?);
        let unreadable = || format!("cannot read {:?}", self.file);
        // /dev/stdin cannot be opened when it is a socket, as Node.js and systemd make it.
        let is_stdin = self.file.as_os_str() == "-";
        let file = if is_stdin {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(&self.file)
        };
        let mut file = file.with_context(unreadable)?;
        let about = file.metadata().with_context(unreadable)?;
        ensure!(!about.is_dir(), "{:?} is a directory", self.file);
        let store = self.target.connect(true)?;

        let (mut contents, capacity) = (Vec::new(), store.capacity().unwrap_or(MAX_STREAMED_BYTES));
        // Files in /proc and /sys claim a size of at most a page, whatever they hold.
        if about.is_file() && about.len() > 1 << 16 && file.stream_position().is_ok_and(|at| at == 0) {
            item.size = about.len();
            self.put_in_place(&store, &mut item, &mut file)?;
        } else {
            let (is_typed, mut stream) = (file.is_terminal(), file.take(capacity + 1));
            match is_typed {
                true => stream.read_to_end(&mut contents),
                false => watch("reading", Measure::Bytes(None), |bar| {
                    bar.wrap_read(stream).read_to_end(&mut contents)
                }),
            }
            .with_context(unreadable)?;
            ensure!(
                contents.len() as u64 <= capacity,
                "{:?} is larger than the {} that can be stored",
                self.file,
                ByteSize(capacity)
            );
            item.bytes = contents[..].into();
            let control = self.target.control_for(item.bytes.len());
            let put = || store.run(Batch::Put, std::slice::from_mut(&mut item), &control);
            watch_call("storing", Some(contents.len() as u64), &control, put)?;
        }
        let size = ByteSize(item.size);
        match item.outcome {
            Outcome::NoRoom if item.size > store.capacity().unwrap_or(u64::MAX) => {
                bail!(
                    "no room: {:?} is larger than the {} that the store holds",
                    self.file,
                    ByteSize(capacity)
                )
            }
            Outcome::NoRoom => bail!("no room for {size}: the store is full of what may not be evicted"),
            Outcome::WriteLimit => {
                bail!("the disk has taken its bytes for the day; see the option daily_writes")
            }
            _ => {}
        }
        let control = self.target.control_for(item.size);
        watch("writing to the slower tiers", Measure::Time, |_| store.flush(&control))?;
        for tier in 1..store.tiers() {
            let tier = store.stats(tier, &control)?;
            ensure!(
                tier.dropped_writes == 0,
                "it is stored, but tier {} is down or did not take it",
                tier.label
            );
        }
        Ok(Verdict::Done)
    }

    fn put_in_place(&self, store: &Store, item: &mut Item<'_>, file: &mut File) -> Result<()> {
        let Some(mut room) = store.reserve(item, &store.control(None))? else { return Ok(()) };
        let read = watch("reading", Measure::Bytes(Some(item.size)), |bar| {
            let mut file = bar.wrap_read(&mut *file);
            room.bytes_mut().chunks_mut(STRIDE_BYTES).try_for_each(|stride| file.read_exact(stride))
        });
        let is_whole = match read.and_then(|()| file.read(&mut [0])) {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => false,
            other => other.with_context(|| format!("cannot read {:?}", self.file))? == 0,
        };
        ensure!(is_whole, "{:?} changed its size while it was being read", self.file);
        let control = self.target.control_for(item.size);
        item.outcome = watch_call("storing", Some(item.size), &control, || room.commit(&control))?;
        Ok(())
    }
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    target: Target,
    name: OsString,
}

impl Get {
    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        let mut item = Item::new(Name::new(self.name.as_encoded_bytes())?);
        let (store, control) = (self.target.connect(false)?, self.target.patient());
        let Some(borrow) = watch_call("verifying", None, &control, || store.borrow(&mut item, &control))?
        else {
            let fate = if item.outcome == Outcome::Damaged {
                "was damaged, and has been dropped"
            } else {
                "is missing"
            };
            eprintln!("kvloft: \"{}\" {fate}", item.name);
            return Ok(Verdict::MissOrDamage);
        };
        // A terminal, or a pager behind a pipe, would have the bar drawn over its text.
        let is_to_file = io::stdout().as_fd().try_clone_to_owned().and_then(|it| File::from(it).metadata());
        match is_to_file.is_ok_and(|about| about.is_file()) {
            true => watch("writing", Measure::Bytes(Some(borrow.bytes().len() as u64)), |bar| {
                let mut out = bar.wrap_write(&mut *out);
                borrow.bytes().chunks(STRIDE_BYTES).try_for_each(|stride| out.write_all(stride))
            }),
            false => out.write_all(borrow.bytes()),
        }?;
        borrow.release()?;
        Ok(Verdict::Done)
    }
}
