//! Moves rows between one device and staging memory, with a kernel launch for many thousands of runs.

use std::{ffi::CStr, sync::Arc};

use super::{gather::Direction, layout::Row, stage::SLOTS};
use crate::{
    Result,
    sys::cuda::{Context, Event, Kernel, PinnedMemory, Stream},
};

const PTX: &CStr = match CStr::from_bytes_with_nul(concat!(include_str!("gather.ptx"), "\0").as_bytes()) {
    Ok(text) => text,
    Err(_) => panic!("gather.ptx holds a NUL"),
};

/// A slot's worth of these gives every warp of a launch one.
const TILE_BYTES: u64 = 8 << 10;
const TILES_PER_SLOT: usize = 32 << 10;
const WIDEST_UNIT_BYTES: u64 = 16;
const WARPS_PER_BLOCK: u32 = 8;
/// These keep 512 KiB in flight, several times what PCIe 5 needs, and leave most of a device to the engine.
const MAX_BLOCKS: u32 = 128;

/// What one warp moves. gather.ptx reads this layout.
#[repr(C, align(16))]
struct Tile {
    device: u64,
    staged: u64,
    stride: u64,
    units: u16,
    run_units: u16,
    /// A unit has 2 to this power bytes, and every address is a multiple of that.
    unit_shift: u32,
}

/// Cuts a row that is staged from `staged` on: short runs share a tile, and a long one takes several.
fn tiles(row: Row, staged: u64) -> impl Iterator<Item = Tile> {
    let runs_per_tile = (TILE_BYTES / row.run_bytes).max(1);
    (0..row.count).step_by(runs_per_tile as usize).flat_map(move |run| {
        (0..row.run_bytes).step_by(TILE_BYTES as usize).map(move |skipped| {
            let (count, bytes) =
                (runs_per_tile.min(row.count - run), TILE_BYTES.min(row.run_bytes - skipped));
            let device = row.address + run * row.stride + skipped;
            let staged = staged + run * row.run_bytes + skipped;
            let unit_shift = (device | staged | row.stride | bytes | WIDEST_UNIT_BYTES).trailing_zeros();
            let (units, run_units) = (((count * bytes) >> unit_shift) as u16, (bytes >> unit_shift) as u16);
            Tile { device, staged, stride: row.stride, units, run_units, unit_shift }
        })
    })
}

/// A stream, and a table of tiles for each staging slot.
pub(super) struct Queue {
    pub context: Arc<Context>,
    stream: Stream,
    kernel: Kernel,
    tables: PinnedMemory,
    direction: Direction,
    /// Tiles that are written and not launched. They all belong to one slot.
    pending: usize,
    /// What a slot's last launch ends with.
    done: [Option<Event>; SLOTS],
}

impl Queue {
    pub fn new(context: &Arc<Context>, direction: Direction) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            stream: Stream::new(context)?,
            kernel: Kernel::load(context, PTX, c"kvloft_move_tiles")?,
            tables: PinnedMemory::new(context, SLOTS * TILES_PER_SLOT * size_of::<Tile>())?,
            direction,
            pending: 0,
            done: Default::default(),
        })
    }

    fn table(&self, slot: usize) -> *mut Tile {
        self.tables.start().cast::<Tile>().wrapping_add(slot * TILES_PER_SLOT)
    }

    /// Safety: the row is this context's memory, and its bytes at `staged` are pinned. Both stay
    /// untouched until `wait` or `drain` has returned.
    pub unsafe fn push(&mut self, slot: usize, row: Row, staged: *mut u8) -> Result<()> {
        for tile in tiles(row, staged.expose_provenance() as u64) {
            if self.pending == TILES_PER_SLOT {
                self.launch(slot)?;
            }
            self.wait(slot)?;
            // SAFETY: the entry lies in the slot's table, which no kernel is reading.
            unsafe { self.table(slot).add(self.pending).write(tile) };
            self.pending += 1;
        }
        Ok(())
    }

    pub fn launch(&mut self, slot: usize) -> Result<()> {
        let count = std::mem::take(&mut self.pending) as u32;
        if count > 0 {
            let grid = (count.div_ceil(WARPS_PER_BLOCK).min(MAX_BLOCKS), 32 * WARPS_PER_BLOCK);
            let table = self.table(slot).expose_provenance() as u64;
            let arguments = [table, count.into(), (self.direction == Direction::Scatter).into()];
            // SAFETY: these are the kernel's arguments, and `push`'s caller vouched for the tiles.
            unsafe { self.kernel.launch(&self.stream, grid, arguments) }?;
            self.done[slot] = Some(self.stream.mark()?);
        }
        Ok(())
    }

    /// Until the device has finished with a slot.
    pub fn wait(&mut self, slot: usize) -> Result<()> {
        self.done[slot].take().map_or(Ok(()), |event| event.synchronize())
    }

    pub fn mark(&self) -> Result<Event> {
        self.stream.mark()
    }

    /// Until the device has finished with everything. Tiles that were not launched are dropped.
    pub fn drain(&mut self) -> Result<()> {
        (self.pending, self.done) = Default::default();
        self.stream.synchronize()
    }
}
