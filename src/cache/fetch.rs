//! Making a lease's stored parts resident, with one load however many requests want them.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use super::{Cache, Lease, Load, Marks, Placed, observe::Offer, resident::Publisher};
use crate::{
    Result,
    error::ensure,
    memory::{EngineEvent, Pages, Writable},
    op::{Control, Turn},
};

/// A lease's stored parts of one space, on their way to being resident.
pub struct Fetch {
    lease: Arc<Lease>,
    space: u32,
    first_block: usize,
    pages: Pages<Writable>,
    load: Load,
    marks: Marks,
}

impl Fetch {
    pub fn bytes(&self) -> u64 {
        self.pages.bytes()
    }
}

impl Cache {
    /// Holds free pages of a space's pool for the lease's leading parts in that space. No page is written
    /// before `after`. The first paged space comes before the others.
    pub fn prepare_fetch(
        &self,
        lease: Arc<Lease>,
        (space, pages): (u32, &[u32]),
        marks: Marks,
        after: Option<EngineEvent>,
    ) -> Result<Fetch> {
        self.options.check_unsharded("fetch")?;
        ensure!(marks.classes != 0, Invalid, "the class mask is empty");
        lease.resident()?.hold.check_is_of(self.resident()?)?;
        let (own, count) = (lease.parts_of(space)?, pages.len());
        let parts = own.parts.len();
        ensure!(
            count <= parts,
            Invalid,
            "there are {count} pages, and the lease has {parts} parts in space {space}"
        );
        let pages = self.pool(space as usize)?.write(pages)?;
        self.check_loadable(&pages)?;
        let mut load = Load::new(&lease, own.parts.start, &pages)?;
        load.after = after;
        lease.resident()?.unfetched.fetch_or(u32::from(parts > 0) << space, SeqCst);
        Ok(Fetch { lease, space, first_block: own.first_block, pages, load, marks })
    }

    /// Loads and publishes the parts, and adds them to the lease. Those that another request is loading are
    /// waited for, and come out as duplicates. A failure leaves the later pages refused.
    pub fn fetch(&self, fetch: Fetch, control: &Control) -> (Placed, Result<()>) {
        let mut placed = Placed::default();
        let result = if fetch.pages.numbers().is_empty() {
            Ok(())
        } else {
            self.run_fetch(fetch, &mut placed, control)
        };
        (placed, result)
    }

    fn run_fetch(&self, fetch: Fetch, placed: &mut Placed, control: &Control) -> Result<()> {
        let Fetch { lease, space, first_block: first, mut pages, load, marks } = fetch;
        let (resident, part, count) = (self.resident()?, lease.resident()?, pages.numbers().len());
        let mut fetched = control.retry(|wait| part.fetched.try_lock_for(wait))?;
        let held = match fetched.take() {
            Some(held) => fetched.insert(held),
            None => fetched.insert(part.hold.share()?),
        };
        let held_before = held.blocks;
        drop(lease.loading.lock().take());
        let mut turn: Option<Turn<_>> = None;
        let present = loop {
            let present = resident.catch_up(
                (&lease.content, &lease.provenance, held),
                space as usize,
                first..first + count,
            )?;
            let next = (present < count).then(|| (lease.content.chain.key(first + present), space));
            match next.filter(|next| turn.as_ref().is_none_or(|turn| turn.key != *next)) {
                Some(next) => {
                    drop(turn.take());
                    turn = Some(self.loads.take(next, control)?);
                }
                None => break present,
            }
        };
        let loaded = self.load_from(present, load, &mut pages, control);
        let mut numbers = pages.numbers()[..present + loaded.blocks].to_vec();
        drop(pages);
        if !numbers.is_empty() {
            // What was loaded is kept even at the deadline, but then nothing waits for a write-back.
            let timeout = Some(control.check().unwrap_or_default());
            let (_offloading, mut who) =
                (self.offloading(timeout)?, Publisher::new(&lease.content, &lease.provenance, &mut fetched));
            let result = resident.publish(&mut who, space as usize, (first, &mut numbers), marks);
            drop(turn);
            self.write_back(&who.departed, timeout);
            *placed = result?;
            let offer = Offer { space, held: held_before, blocks: first..first + numbers.len(), marks };
            self.model.observer.fetched(&lease, offer, placed);
            if placed.duplicates + placed.stored == lease.parts_of(space)?.parts.len() {
                part.unfetched.fetch_and(!(1 << space), SeqCst);
            }
        }
        loaded.result
    }
}
