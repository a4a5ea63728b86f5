//! One call's worth of a batch: where each object's header and payload lie while they move.

use std::{ops::Range, sync::Arc};

use rustc_hash::FxHashSet;

use super::{
    keys::{Keyspace, Part, SPLIT_FROM_BYTES},
    link::{Connection, Lent, Link, Memory, Slab, addresses},
};
use crate::{
    Result,
    key::Name,
    op::{Control, Lane, Pending},
    store::{Item, header::Header, tier::Items},
    sys::mooncake::Transfer,
};

/// Each has three keys to ask about, and Mooncake's TCP queue overflows at some thousands of keys.
const ROUND_ITEMS: usize = 160;
/// Small enough to stay in the processor's cache between the copy and the transfer.
const ROUND_BYTES: u64 = 8 << 20;
/// Each call costs round trips to the master, so what needs no staging goes in larger rounds.
const IN_PLACE_DISCOUNT: u64 = 8;

/// What a round asks of the cluster, on one of the link's threads.
pub type Call<T> = Box<dyn FnOnce(&Link, &Arc<Connection>) -> Result<T> + Send>;

/// How much of a round an item takes.
pub fn weight(link: &Link, item: &Item<'_>, control: &Control) -> u64 {
    item.bytes.len() / lend(link, item, control).map_or(1, |_| IN_PLACE_DISCOUNT)
}

/// Runs a batch in rounds. While one is on its way, the next is prepared and the one before is finished.
/// Two are never on their way at once: Mooncake polls for each, which halved the speed on two cores.
pub fn in_rounds<'a, State, Answer: Send + 'static>(
    link: &Arc<Link>,
    lane: Lane,
    mut items: &mut Items<'_, 'a>,
    control: &Control,
    weight: impl Fn(&Item<'a>) -> u64,
    mut prepare: impl FnMut(&mut Items<'_, 'a>) -> Result<(State, Call<Answer>)>,
    mut finish: impl FnMut(&mut Items<'_, 'a>, State, Answer) -> Result<()>,
) -> Result<()> {
    let mut flying: Option<(&mut Items<'_, 'a>, _, Pending<Result<Result<Answer>>>)> = None;
    while !items.is_empty() || flying.is_some() {
        // Mooncake fills only the last slot of a key that a call repeats.
        let (mut names, mut total) = (FxHashSet::<Name<'a>>::default(), 0u64);
        let fitting = items.iter().take(ROUND_ITEMS).take_while(|item| {
            total = total.saturating_add(weight(item));
            (names.is_empty() || total <= ROUND_BYTES) && names.insert(item.name)
        });
        let count = fitting.count();
        let next;
        (next, items) = std::mem::take(&mut items).split_at_mut(count);
        let prepared = (count > 0).then(|| prepare(next));
        let landed = match flying.take() {
            Some((round, state, answer)) => {
                let bytes = round.iter().map(|item| item.bytes.len()).sum();
                Some((round, state, answer.wait_for_bytes(bytes, control)???))
            }
            None => None,
        };
        let launched = prepared
            .map(|prepared| prepared.and_then(|(state, call)| Ok((next, state, link.call(lane, call)?))));
        landed.map_or(Ok(()), |(round, state, answer)| finish(round, state, answer))?;
        flying = launched.transpose()?;
    }
    Ok(())
}

/// An item's memory and what holds it, if it is one registered range that is on loan until retirement.
fn lend(link: &Link, item: &Item<'_>, control: &Control) -> Option<(Range<usize>, Lent)> {
    let memory = item.bytes.addresses().filter(|_| item.bytes.len() >= SPLIT_FROM_BYTES)?;
    let loan = control.extend_loan()?;
    link.region_of(&memory).map(|region| (memory, (region, loan)))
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
    lent: Vec<Lent>,
}

impl Plan {
    pub fn stage(&mut self, size: u64) {
        self.add(size, None);
    }

    pub fn lend_or_stage(&mut self, link: &Link, item: &Item<'_>, control: &Control) {
        let (in_place, lent) = lend(link, item, control).unzip();
        self.lent.extend(lent);
        self.add(item.bytes.len(), in_place);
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
pub fn transfers(keyspace: &Keyspace, name: Name<'_>, spot: &Spot, slab: &[u8]) -> Vec<Transfer> {
    let transfer = |part, memory| Transfer { key: keyspace.key(part, name), memory };
    let (header, staged) = (spot.header(), spot.staged_payload().unwrap_or_default());
    if !spot.is_split() {
        return vec![transfer(Part::Whole, addresses(&slab[header.start..staged.end]))];
    }
    let payload = spot.in_place.clone().unwrap_or_else(|| addresses(&slab[staged]));
    vec![transfer(Part::Header, addresses(&slab[header])), transfer(Part::Payload, payload)]
}
