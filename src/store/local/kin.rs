//! A map from a hash to a number, for writers: how many children a name has, and where a group starts.
//!
//! Counting by name lets a parent come after its children, or be stored again, and still outlast them.

use super::{
    cell::{Cell, Corrupt, Sound},
    table::Table,
};

/// The map is at most two thirds full, so a longer run means damage.
const MAX_PROBES: usize = 2048;

#[derive(Clone, Copy)]
pub enum Kin {
    ChildrenOf(u64),
    /// The id of the group's first member, plus one.
    FirstOf(u64),
}

impl Kin {
    fn key(self) -> u64 {
        match self {
            Self::ChildrenOf(hash) => hash,
            Self::FirstOf(hash) => !hash,
        }
    }
}

fn home(cells: &[Cell], key: u64) -> usize {
    ((u128::from(key) * cells.len() as u128) >> 64) as usize
}

/// The key's cell and value, or the empty cell where it would go and 0.
fn locate(cells: &[Cell], key: u64) -> Sound<(usize, u32)> {
    let home = home(cells, key);
    for index in (home..cells.len()).chain(0..home).take(MAX_PROBES) {
        if cells[index].is_empty() {
            return Ok((index, 0));
        }
        let (other, value) = cells[index].get()?;
        if other == key {
            return Ok((index, value));
        }
    }
    Err(Corrupt)
}

impl Table {
    /// 0 if it is not there.
    pub fn kin(&self, kin: Kin) -> Sound<u32> {
        Ok(locate(self.kin_cells(), kin.key())?.1)
    }

    /// 0 removes it.
    pub fn set_kin(&self, kin: Kin, value: u32) -> Sound<()> {
        let cells = self.kin_cells();
        let (mut gap, _) = locate(cells, kin.key())?;
        if value != 0 {
            cells[gap].set(kin.key(), value);
            return Ok(());
        }
        // Close the gap, so that no later key is cut off from its home.
        let steps = |from: usize, to: usize| if from <= to { to - from } else { to + cells.len() - from };
        for index in (gap + 1..cells.len()).chain(0..gap).take_while(|&index| !cells[index].is_empty()) {
            let (key, value) = cells[index].get()?;
            if steps(home(cells, key), index) >= steps(gap, index) {
                cells[gap].set(key, value);
                gap = index;
            }
        }
        cells[gap].clear();
        Ok(())
    }
}
