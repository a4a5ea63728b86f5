//! Calls that look at every entry: list, stats, verify and purge.

use std::{
    sync::{
        Arc,
        atomic::{
            Ordering::{Relaxed, SeqCst},
            fence,
        },
    },
    time::Duration,
};

use super::{
    Local,
    entry::{Entry, Id, Phase},
    format::{PAGE_BYTES, VERSION},
    names::Found,
    pages::pages_for,
    slot::{Slots, members},
    table::Chore,
};
use crate::{
    Error, Result,
    op::Control,
    store::{Metadata, Outcome},
};

#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub name: Vec<u8>,
    pub size: u64,
    pub metadata: Metadata,
    pub priority: i8,
    pub uses: u32,
    pub children: u32,
    pub pinned: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub format_version: u64,
    pub budget_bytes: u64,
    pub table_bytes: u64,
    /// Room for objects, and so the size of the largest.
    pub capacity_bytes: u64,
    /// Room that no object, reservation or pin takes.
    pub free_bytes: u64,
    /// The sum of the objects' sizes.
    pub object_bytes: u64,
    pub pinned_bytes: u64,
    pub objects: u64,
    pub max_objects: u64,
    /// Open handles, in every process.
    pub handles: u64,
    /// By every process, in the last day.
    pub written_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Verification {
    pub good_objects: u64,
    pub good_bytes: u64,
    /// Objects whose payloads were damaged.
    pub damaged_names: Vec<Vec<u8>>,
    /// Faults in the table or the files' lengths that this handle has put right since it connected.
    pub table_faults: u64,
}

impl Local {
    /// An entry in any phase but free, unless it is damaged.
    fn survey(&self, id: Id, entry: &Entry) -> Option<Found> {
        let state = Some(entry.state()).filter(|state| !state.is(Phase::Free))?;
        Some(Found { id, state, record: entry.record(self.table.format.seed, state)? })
    }

    fn is_findable(&self, found: &Found) -> bool {
        found.state.is(Phase::Live) && self.table.is_indexed(self.table.hash(found.record.name()), found.id)
    }

    pub fn list(&self) -> impl Iterator<Item = Listing> {
        self.table.used_entries().filter_map(|(id, entry)| {
            let Found { record, .. } = self.survey(id, entry).filter(|found| self.is_findable(found))?;
            Some(Listing {
                name: record.name().to_vec(),
                size: record.size(),
                metadata: record.metadata(),
                priority: record.priority(),
                uses: entry.uses.load(Relaxed),
                children: entry.children.load(Relaxed),
                pinned: !entry.pins.is_empty(),
            })
        })
    }

    pub fn stats(&self, control: &Control) -> Result<Stats> {
        self.tidy(|writer| writer.reap().map(drop));
        let (format, mut handles) = (&self.table.format, Slots::default());
        self.table.header().open_slots.add_to(&mut handles);
        let mut stats = Stats {
            format_version: VERSION,
            budget_bytes: format.budget,
            table_bytes: format.table_bytes(),
            capacity_bytes: format.arena_bytes(),
            free_bytes: format.arena_bytes(),
            max_objects: format.entries.into(),
            handles: members(&handles).count() as u64,
            written_bytes: self.table.header().wear.in_last_day(self.table.header().ledger.now()),
            ..Stats::default()
        };
        for (id, entry) in self.table.used_entries() {
            control.check_at(id as usize)?;
            let Some(found) = self.survey(id, entry) else { continue };
            let size = found.record.size();
            stats.free_bytes = stats.free_bytes.saturating_sub(u64::from(pages_for(size)) * PAGE_BYTES);
            stats.pinned_bytes += if entry.pins.is_empty() { 0 } else { size };
            if self.is_findable(&found) {
                stats.objects += 1;
                stats.object_bytes += size;
            }
        }
        Ok(stats)
    }

    /// `patience` is how long it waits for the lock.
    pub fn verify(self: &Arc<Self>, patience: Duration, control: &Control) -> Result<Verification> {
        self.table.add_chore(Chore::Rebuild);
        self.write(&control.step(patience), |_| Ok(()))?;
        let mut report = Verification::default();
        for (id, entry) in self.table.used_entries() {
            let Some(found) = self.survey(id, entry).filter(|found| found.state.is(Phase::Live)) else {
                continue;
            };
            match self.read_unpinned(&found, |place| self.arena.checksum(place, control))? {
                Outcome::Done => {
                    report.good_objects += 1;
                    report.good_bytes += found.record.size();
                }
                Outcome::Damaged => report.damaged_names.push(found.record.name().to_vec()),
                _ => {}
            }
        }
        report.table_faults = self.table_faults.load(Relaxed);
        Ok(report)
    }

    pub fn purges(&self) -> u64 {
        self.table.header().purges.load(SeqCst)
    }

    /// Needs no lock, so a frozen writer cannot keep a tenant's state alive.
    pub(super) fn kill_matching(&self, matches: impl Fn(&[u8]) -> bool, control: &Control) -> Result<u64> {
        let mut count = 0;
        self.table.header().purges.fetch_add(1, SeqCst);
        fence(SeqCst);
        let scan = self.table.used_entries().try_for_each(|(id, entry)| {
            // Reservations die too, or their commits would bring purged state back.
            let state = entry.state();
            if !state.is(Phase::Free) && matches(entry.unchecked_record().name()) {
                count += u64::from(entry.kill(state) && state.is(Phase::Live));
            }
            control.check_at(id as usize)
        });
        self.table.add_chore(Chore::Sweep);
        self.tidy(|_| Ok(()));
        // Without this, a power loss could bring the objects back.
        self.table_file.sync_data().map_err(|cause| Error::io("save the purge", cause))?;
        scan.map(|()| count)
    }
}
