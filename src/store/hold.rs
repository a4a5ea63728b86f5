//! Holds objects in place, wherever they lie: pinned in a directory, or pulled from a server.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128;

use super::{
    Item, Metadata, Outcome,
    level::Level,
    local::{self, Local},
    stack::{Refs, Stack, patience},
    tier::{Items, chunks},
};
use crate::{
    Result,
    memory::Source,
    op::{Control, Turns},
    sys::{map::Buffer, sync::Mutex},
};

/// A chain is pulled this much at a time, so that a deadline finds a prefix complete.
const PULL_BYTES: u64 = 16 << 20;
const PULL_ITEMS: usize = 512;

/// A verified copy of a remote object.
pub struct Private {
    bytes: Buffer,
    metadata: Metadata,
    checksum: Option<u64>,
}

/// What lets requests for the same objects share one pull. Names are known by their hashes.
pub struct Pulls {
    /// The first names of the rounds that are being pulled.
    turns: Arc<Turns<u128>>,
    copies: Mutex<FxHashMap<u128, Weak<Private>>>,
}

fn id(item: &Item<'_>) -> u128 {
    xxh3_128(item.name.as_bytes())
}

impl Pulls {
    pub fn new() -> Self {
        Self { turns: Turns::new(), copies: Mutex::default() }
    }

    /// A copy that someone still holds, if it is the object that the server has just described.
    fn copy_of(&self, item: &Item<'_>) -> Option<Arc<Private>> {
        let copy = self.copies.lock().get(&id(item))?.upgrade()?;
        let is_same = (copy.bytes.len() as u64, copy.metadata, copy.checksum)
            == (item.size, item.metadata, item.checksum);
        (is_same && item.checksum.is_some()).then_some(copy)
    }

    fn offer(&self, item: &Item<'_>, copy: &Arc<Private>) {
        let mut copies = self.copies.lock();
        if copies.len() == copies.capacity() {
            copies.retain(|_, copy| copy.strong_count() > 0);
            let live = copies.len();
            copies.reserve(live);
        }
        copies.insert(id(item), Arc::downgrade(copy));
    }
}

pub enum Held {
    Local { level: usize, pinned: Arc<local::Pinned> },
    Private(Arc<Private>),
}

impl Held {
    /// `None` if the object is damaged, and that copy is then dropped.
    pub fn open(&self, control: &Control) -> Result<Option<Borrow>> {
        Ok(match self {
            Self::Local { pinned, .. } => pinned.clone().open(control)?.map(Lent::Local),
            Self::Private(copy) => Some(Lent::Private(copy.clone())),
        }
        .map(Borrow))
    }

    pub fn source(&self) -> Source<'_> {
        match self {
            Self::Local { pinned, .. } => pinned.source(),
            Self::Private(copy) => Source::Memory(copy.bytes[..].into()),
        }
    }

    pub fn judge(&self, checksum: Result<u64>) -> Result<bool> {
        match self {
            Self::Local { pinned, .. } => pinned.judge(checksum),
            Self::Private(copy) => Ok(copy.checksum == Some(checksum?)),
        }
    }
}

enum Lent {
    Local(local::Borrow),
    Private(Arc<Private>),
}

/// An object's verified bytes.
pub struct Borrow(Lent);

impl Borrow {
    pub fn bytes(&self) -> &[u8] {
        match &self.0 {
            Lent::Local(borrow) => borrow.bytes(),
            Lent::Private(copy) => &copy.bytes,
        }
    }

    /// As dropping it, but says if damage to a table may have let the bytes change meanwhile.
    pub fn release(self) -> Result<()> {
        if let Lent::Local(borrow) = self.0 { borrow.release() } else { Ok(()) }
    }

    /// Makes `item` a put of these bytes.
    pub(super) fn as_source<'a>(&'a self, item: Item<'a>) -> Item<'a> {
        let (metadata, checksum) = match &self.0 {
            Lent::Local(borrow) => (borrow.metadata(), Some(borrow.checksum())),
            Lent::Private(copy) => (copy.metadata, copy.checksum),
        };
        Item { bytes: self.bytes().into(), size: self.bytes().len() as u64, metadata, checksum, ..item }
    }
}

/// Where a remote object is read to.
enum Landing<'s> {
    Reserved { room: Box<local::Reservation>, level: usize, local: &'s Arc<Local> },
    Private(Buffer),
}

impl Stack {
    /// Holds each item's object from the fastest of the levels that pass `is_source`, and sets its outcome.
    /// Remote objects are pulled into the local level `home` if it has room, and else into private memory.
    pub fn hold(
        self: &Arc<Self>,
        items: &mut [Item<'_>],
        is_source: impl Fn(usize, &Arc<Level>) -> bool,
        home: Option<usize>,
        control: &Control,
    ) -> (Vec<Option<Held>>, Result<()>) {
        // The items move between lists on the way, and their addresses say which is which.
        let mut held: FxHashMap<*const Item<'_>, Held> = FxHashMap::default();
        let result = self.fall_through_some(items, is_source, |index, level, items| {
            let mut keep =
                |item: &Item<'_>, object| drop(held.insert(std::ptr::from_ref(item).cast(), object));
            match &level.local {
                Some(local) => level.run(items, |_, items| {
                    for item in items {
                        if let Some(pinned) = local.pin(item) {
                            keep(item, Held::Local { level: index, pinned });
                        }
                    }
                    Ok(())
                }),
                None => self.pull(index, items, home, control, keep),
            }
        });
        (items.iter().map(|item| held.remove(&std::ptr::from_ref(item))).collect(), result)
    }

    fn pull(
        self: &Arc<Self>,
        source: usize,
        items: &mut Items<'_, '_>,
        home: Option<usize>,
        control: &Control,
        mut keep: impl FnMut(&Item<'_>, Held),
    ) -> Result<()> {
        let level = &self.levels[source];
        let described = level.run(items, |tier, items| tier.exists(items, control));
        let mut there: Refs<'_, '_> =
            items.iter_mut().map(|item| &mut **item).filter(|item| item.outcome == Outcome::Done).collect();
        there.iter_mut().for_each(|item| item.outcome = Outcome::Failed);
        let mut home = home.and_then(|index| Some((index, self.levels[index].local.as_ref()?)));
        // A purge comes to a slower home before it comes to the source, so it could miss a reservation.
        let copying =
            home.filter(|&(index, _)| index > source).map(|(index, _)| self.levels[index].copying.try_read());
        home.take_if(|_| matches!(copying, Some(None)));
        for round in chunks(&mut there, PULL_ITEMS, PULL_BYTES, |item| item.size) {
            let _turn = self.pulls.turns.take(id(round[0]), control)?;
            let mut round: Refs<'_, '_> = round.iter_mut().map(|item| &mut **item).collect();
            round.retain(|item| {
                let faster = home.filter(|&(level, _)| level < source);
                // A miss there must not wipe what the server has said of the item.
                let mut found = Item::new(item.name);
                let pinned = faster
                    .and_then(|(level, local)| Some(Held::Local { level, pinned: local.pin(&mut found)? }));
                if pinned.is_some() {
                    (item.size, item.metadata) = (found.size, found.metadata);
                }
                let held = pinned.or_else(|| self.pulls.copy_of(item).map(Held::Private));
                item.outcome = if held.is_some() { Outcome::Done } else { Outcome::Failed };
                held.map(|held| keep(item, held)).is_none()
            });
            if round.is_empty() {
                continue;
            }
            let mut landings = round.iter().map(|item| land(item, &mut home)).collect::<Result<Vec<_>>>()?;
            let reads = round.iter().zip(&mut landings).map(|(item, landing)| match landing {
                Landing::Reserved { room, .. } => Item::with_bytes(item.name, room.bytes_mut()),
                Landing::Private(buffer) => Item::with_bytes(item.name, &mut buffer[..]),
            });
            let mut reads: Vec<_> = reads.collect();
            let result = level.get(&mut reads.iter_mut().collect::<Refs<'_, '_>>(), control);
            for (item, read) in round.iter_mut().zip(reads) {
                // Another size or other metadata means that it was replaced since it was described.
                let is_same = (read.size, read.metadata) == (item.size, item.metadata);
                item.outcome = match read.outcome {
                    Outcome::Done | Outcome::WrongSize if !is_same => Outcome::Missing,
                    outcome => outcome,
                };
                item.checksum = read.checksum;
            }
            for (item, landing) in
                round.iter_mut().zip(landings).filter(|(item, _)| item.outcome == Outcome::Done)
            {
                match landing {
                    Landing::Private(bytes) => {
                        let copy =
                            Arc::new(Private { bytes, metadata: item.metadata, checksum: item.checksum });
                        self.pulls.offer(item, &copy);
                        keep(item, Held::Private(copy));
                    }
                    Landing::Reserved { room, level, local } => {
                        item.outcome = Outcome::Failed;
                        // The bytes are here, so they are kept even just past the caller's deadline.
                        room.commit(&Control::new(10 * patience(item.size)))?;
                        self.levels[level].observer.moved(&self.levels[source].observer, item);
                        if let Some(pinned) = local.pin(item) {
                            keep(item, Held::Local { level, pinned });
                        }
                        self.write_behind(item, source, level + 1..source);
                    }
                }
            }
            result?;
        }
        described
    }
}

/// Reserving before the read means that a purge meanwhile takes the reservation too.
fn land<'s>(item: &Item<'_>, home: &mut Option<(usize, &'s Arc<Local>)>) -> Result<Landing<'s>> {
    let Item { parent, group, priority, metadata, size, .. } = *item;
    let mut wanted = Item { parent, group, priority, metadata, size, ..Item::new(item.name) };
    if let Some((level, local)) = *home {
        match local.reserve(&mut wanted, &Control::new(patience(0))) {
            Ok(Some(room)) => return Ok(Landing::Reserved { room: Box::new(room), level, local }),
            Ok(None) => {}
            Err(_) => *home = None,
        }
    }
    Buffer::new(size).map(Landing::Private)
}
