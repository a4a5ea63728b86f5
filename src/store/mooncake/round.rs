//! One call's worth of a batch: where each object's header and payload lie while they move.

use std::{ops::Range, sync::Arc};

use rustc_hash::FxHashSet;

use super::{
    keys::{Part, SPLIT_FROM_BYTES, key},
    link::{Link, Memory, Slab, addresses},
};
use crate::{
    Result,
    key::Name,
    op::{Control, Loan},
    store::{Item, header::Header, tier::Items},
    sys::mooncake::Transfer,
};

/// Each has three keys to ask about, and Mooncake's TCP queue overflows at some thousands of keys.
const ROUND_ITEMS: usize = 160;
/// Small enough to stay in the processor's cache between the copy and the transfer.
const ROUND_BYTES: u64 = 4 << 20;

/// Runs a batch in rounds, and starts each while the one before is still on its way.
pub fn in_rounds<'a, Flight>(
    items: &mut Items<'_, 'a>,
    bytes: impl Fn(&Item<'a>) -> u64,
    mut start: impl FnMut(&mut Items<'_, 'a>) -> Result<Flight>,
    mut finish: impl FnMut(&mut Items<'_, 'a>, Flight) -> Result<()>,
) -> Result<()> {
    let (mut rest, mut flying, mut flying_names) = (items, None, FxHashSet::default());
    while !rest.is_empty() {
        // Mooncake fills only the last slot of a key that a call repeats.
        let (mut names, mut total) = (FxHashSet::<Name<'a>>::default(), 0u64);
        let fitting = rest.iter().take(ROUND_ITEMS).take_while(|item| {
            total = total.saturating_add(bytes(item));
            (names.is_empty() || total <= ROUND_BYTES) && names.insert(item.name)
        });
        let count = fitting.count();
        let round;
        (round, rest) = std::mem::take(&mut rest).split_at_mut(count);
        // Of two puts of one name, the first must win.
        if let Some((round, flight)) = flying.take_if(|_| !names.is_disjoint(&flying_names)) {
            finish(round, flight)?;
        }
        let started = start(round);
        let finished = flying.take().map_or(Ok(()), |(round, flight)| finish(round, flight));
        let flight = started?;
        if finished.is_err() {
            return finished.and(finish(round, flight));
        }
        (flying, flying_names) = (Some((round, flight)), names);
    }
    flying.map_or(Ok(()), |(round, flight)| finish(round, flight))
}

/// Where one object lies.
pub struct Spot {
    /// In the slab. A staged payload follows it.
    header_at: usize,
    size: usize,
    /// The caller's own memory, if the payload is not staged.
    in_place: Option<Range<usize>>,
}

impl Spot {
    pub fn header(&self) -> Range<usize> {
        self.header_at..self.header_at + Header::BYTES
    }

    pub fn staged_payload(&self) -> Option<Range<usize>> {
        self.in_place.is_none().then(|| self.header().end..self.header().end + self.size)
    }

    pub fn is_split(&self) -> bool {
        self.size as u64 >= SPLIT_FROM_BYTES
    }
}

#[derive(Default)]
pub struct Plan {
    pub spots: Vec<Spot>,
    slab_bytes: u64,
    lent: Vec<(Arc<Range<usize>>, Arc<Loan>)>,
}

impl Plan {
    pub fn stage(&mut self, size: u64) {
        self.add(size, None);
    }

    /// In place where the memory is one registered range that is on loan until retirement.
    pub fn lend_or_stage(&mut self, link: &Link, item: &Item<'_>, control: &Control) {
        let size = item.bytes.len();
        let in_place = item.bytes.addresses().filter(|memory| {
            let loan = control.extend_loan().filter(|_| size >= SPLIT_FROM_BYTES);
            let lent = loan.and_then(|loan| Some((link.region_of(memory)?, loan)));
            lent.map(|lent| self.lent.push(lent)).is_some()
        });
        self.add(size, in_place);
    }

    fn add(&mut self, size: u64, in_place: Option<Range<usize>>) {
        let staged = if in_place.is_none() { size.next_multiple_of(64) } else { 0 };
        self.spots.push(Spot { header_at: self.slab_bytes as usize, size: size as usize, in_place });
        self.slab_bytes += Header::BYTES as u64 + staged;
    }

    pub fn slab(&self, link: &Arc<Link>) -> Result<Slab> {
        link.slab(self.slab_bytes)
    }

    pub fn memory(&mut self, slab: Slab) -> Memory {
        Memory { slab: Arc::new(slab), lent: std::mem::take(&mut self.lent) }
    }
}

/// The values of a whole object, or of a split one's header and payload.
pub fn transfers(name: Name<'_>, spot: &Spot, slab: &[u8]) -> Vec<Transfer> {
    let transfer = |part, memory| Transfer { key: key(part, name), memory };
    let (header, staged) = (spot.header(), spot.staged_payload().unwrap_or_default());
    if !spot.is_split() {
        return vec![transfer(Part::Whole, addresses(&slab[header.start..staged.end]))];
    }
    let payload = spot.in_place.clone().unwrap_or_else(|| addresses(&slab[staged]));
    vec![transfer(Part::Header, addresses(&slab[header])), transfer(Part::Payload, payload)]
}
