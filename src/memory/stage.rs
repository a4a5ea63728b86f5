//! Host memory through which the pages of a device or a file pass. A pool has a fixed amount.

use std::{
    io::{IoSlice, IoSliceMut},
    ops::Range,
    slice,
    sync::Arc,
    time::Duration,
};

use super::{
    device::Queue,
    gather::{Direction, move_row},
    layout::{Layout, Row},
    region::Backing,
};
use crate::{
    Error, Result,
    op::Control,
    sys::{
        self,
        cuda::{Context, Event, PinnedMemory},
        map::Mapping,
        sync::{Mutex, MutexGuard},
    },
};

/// The host works on one slot while the device works on the other.
pub(super) const SLOTS: usize = 2;
/// About 150 microseconds of a PCIe 5 link, which hides a launch and a wait.
const SLOT_BYTES: u64 = 8 << 20;
/// Parts start on multiples of this, which suits both the bus and `O_DIRECT`.
const PART_ALIGNMENT: u64 = 4096;
/// How soon a transfer that waits for its turn notices a cancel.
const TURN_POLL: Duration = Duration::from_millis(5);

/// A range of a page's block.
pub(super) struct Part {
    pub page: u32,
    pub range: Range<u64>,
}

enum Memory {
    Pinned(PinnedMemory),
    Pageable(Mapping),
}

struct Lane {
    direction: Direction,
    /// One for each CUDA context.
    queues: Vec<Queue>,
    memory: Memory,
    slot_bytes: u64,
}

/// A lane for each direction, so that a load never waits for a save.
pub(super) struct Staging([Mutex<Lane>; 2]);

impl Staging {
    pub fn new(layout: &Layout) -> Result<Self> {
        let mut contexts: Vec<&Arc<Context>> = Vec::new();
        for region in &layout.regions {
            if let Backing::Cuda { context, .. } = &region.backing
                && !contexts.iter().any(|known| known.is(context))
            {
                contexts.push(context);
            }
        }
        let lane = |direction, slot_bytes: u64| -> Result<_> {
            let size = SLOTS * slot_bytes as usize;
            let memory = match contexts.first() {
                Some(context) => PinnedMemory::new(context, size).map(Memory::Pinned),
                None => Mapping::private(size).map(Memory::Pageable).map_err(|cause| Error::io("map", cause)),
            };
            let memory =
                memory.map_err(|error| error.within(format_args!("{size} bytes of staging memory")))?;
            let queues =
                contexts.iter().map(|context| Queue::new(context, direction)).collect::<Result<_>>()?;
            Ok(Mutex::new(Lane { direction, queues, memory, slot_bytes }))
        };
        // A store takes a block whole, and gives it in stripes.
        let whole = layout.page_bytes().next_multiple_of(PART_ALIGNMENT).max(SLOT_BYTES);
        Ok(Self([lane(Direction::Gather, whole)?, lane(Direction::Scatter, SLOT_BYTES)?]))
    }

    /// Waits for a lane, and divides its slots into cells of `part_bytes`.
    pub fn turn<'a>(
        &'a self,
        layout: &'a Layout,
        direction: Direction,
        part_bytes: u64,
        control: &'a Control,
    ) -> Result<Turn<'a>> {
        loop {
            if let Some(lane) = self.0[direction as usize].try_lock_for(control.check()?.min(TURN_POLL)) {
                return Ok(Turn {
                    lane,
                    layout,
                    control,
                    cell_bytes: part_bytes.next_multiple_of(PART_ALIGNMENT),
                });
            }
        }
    }
}

/// One transfer's use of a lane. It does not end while a device may still touch a page.
pub(super) struct Turn<'a> {
    lane: MutexGuard<'a, Lane>,
    layout: &'a Layout,
    control: &'a Control,
    cell_bytes: u64,
}

impl Turn<'_> {
    /// How many parts fit in a slot.
    pub fn cells(&self) -> usize {
        (self.lane.slot_bytes / self.cell_bytes) as usize
    }

    fn cell(&self, slot: usize, index: usize) -> *mut u8 {
        assert!(slot < SLOTS && index < self.cells());
        let start = match &self.lane.memory {
            Memory::Pinned(memory) => memory.start(),
            Memory::Pageable(mapping) => mapping.start(),
        };
        start.wrapping_add(slot * self.lane.slot_bytes as usize + index * self.cell_bytes as usize)
    }

    fn wait(&mut self, slot: usize) -> Result<()> {
        self.lane.queues.iter_mut().try_for_each(|queue| queue.wait(slot))
    }

    /// A slot's cells, once the devices have finished with it.
    pub fn open(&mut self, slot: usize) -> Result<slice::ChunksExactMut<'_, u8>> {
        self.wait(slot)?;
        // SAFETY: the slot lies in the lane's memory, which no device uses and this turn has alone.
        let bytes = unsafe { slice::from_raw_parts_mut(self.cell(slot, 0), self.lane.slot_bytes as usize) };
        Ok(bytes.chunks_exact_mut(self.cell_bytes as usize))
    }

    /// Moves each part between its page and its cell. Devices go on after this returns.
    ///
    /// Safety: the pages are held until the turn ends, and for writing if the lane scatters.
    pub unsafe fn start(&mut self, slot: usize, parts: impl Iterator<Item = Part>) -> Result<()> {
        self.wait(slot)?;
        let layout = self.layout;
        for (index, Part { page, range }) in parts.enumerate() {
            assert!(range.end - range.start <= self.cell_bytes);
            let cell = self.cell(slot, index);
            for (region, row) in layout.rows(page, range.clone()) {
                let backing = &layout.regions[region].backing;
                // A file takes a system call for each run, so a slot of short ones can take seconds.
                if matches!(backing, Backing::File { .. }) && row.count > 1 {
                    self.control.check()?;
                }
                // SAFETY: the row's bytes lie within the cell, and its page is held.
                unsafe {
                    let staged = cell.add((row.at - range.start) as usize);
                    self.lane.move_row(slot, backing, row, staged)?;
                }
            }
        }
        self.lane.queues.iter_mut().try_for_each(|queue| queue.launch(slot))
    }

    /// Events that happen when all that has been started is done.
    pub fn mark(&self) -> Result<Vec<Event>> {
        self.lane.queues.iter().map(Queue::mark).collect()
    }

    /// Waits for every device, whatever becomes of the others.
    pub fn drain(&mut self) -> Result<()> {
        let results: Vec<_> = self.lane.queues.iter_mut().map(Queue::drain).collect();
        results.into_iter().collect()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // A stream fails to drain only when its context has failed, and then nothing runs in it.
        let _ = self.drain();
    }
}

impl Lane {
    /// Safety: as `Turn::start`, and the row's bytes at `staged` lie in the slot.
    unsafe fn move_row(&mut self, slot: usize, backing: &Backing, row: Row, staged: *mut u8) -> Result<()> {
        match backing {
            Backing::Cuda { context, .. } => {
                let mut own = self.queues.iter_mut().filter(|queue| queue.context.is(context));
                // SAFETY: by this function's contract; a lane that has queues is pinned.
                own.try_for_each(|queue| unsafe { queue.push(slot, row, staged) })
            }
            Backing::File { file, .. } => {
                // SAFETY: by this function's contract.
                let bytes = unsafe { slice::from_raw_parts_mut(staged, row.len() as usize) };
                let mut runs = bytes.chunks_mut(row.run_bytes as usize).zip(row.runs());
                runs.try_for_each(|(run, (_, offset))| match self.direction {
                    Direction::Gather => sys::file::read_all_at(file, &mut [IoSliceMut::new(run)], offset)
                        .map_err(|cause| Error::io("read the pool's file", cause)),
                    Direction::Scatter => sys::file::write_all_at(file, &mut [IoSlice::new(run)], offset)
                        .map_err(|cause| Error::io("write the pool's file", cause)),
                })
            }
            Backing::Host | Backing::Pinned | Backing::Owned { .. } => {
                // SAFETY: by this function's contract.
                unsafe { move_row(row, staged, self.direction) };
                Ok(())
            }
            Backing::Remote(_) => unreachable!("a remote pool has no staging"),
        }
    }
}
