//! The writers' lock: one shared word that holds its owner's token.
//!
//! It is taken from an owner only when that owner's byte lock is free, so a frozen writer keeps it
//! and a dead one does not.

use std::{
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed},
    time::Duration,
};

use super::{
    slot::Slot,
    table::{Chore, Table},
};
use crate::{
    Error, ErrorKind, Result,
    error::error,
    op::Control,
    sys,
    sys::sync::{Mutex, MutexGuard},
};

const HAS_WAITERS: u32 = 1 << 31;
const SPINS: u32 = 200;
/// A dying owner wakes nobody, so waiters look again this often.
const RECHECK: Duration = Duration::from_millis(5);

pub struct Lock<'a> {
    table: &'a Table,
    token: u32,
    /// A handle's threads share one token, so they take turns first.
    _turn: MutexGuard<'a, ()>,
}

fn next_wait(control: &Control) -> Result<Duration> {
    control.check().map(|left| left.min(RECHECK)).map_err(|cause: Error| match cause.kind() {
        ErrorKind::Timeout => error!(Busy, "the store is busy: another writer holds its lock, and {cause}"),
        _ => cause,
    })
}

impl<'a> Lock<'a> {
    pub fn acquire(table: &'a Table, slot: &Slot, turns: &'a Mutex<()>, control: &Control) -> Result<Self> {
        let mut turn = turns.try_lock();
        let turn = loop {
            match turn {
                Some(turn) => break turn,
                None => turn = turns.try_lock_for(next_wait(control)?),
            }
        };
        let word = &table.header().lock;
        let (mut mine, mut spins) = (slot.token, 0);
        while let Err(seen) = word.compare_exchange(0, mine, Acquire, Relaxed) {
            while spins < SPINS && word.load(Relaxed) != 0 {
                spins += 1;
                std::hint::spin_loop();
            }
            if word.load(Relaxed) != seen {
                continue;
            }
            // Others may be asleep too, and whoever gets the lock must wake the next.
            mine |= HAS_WAITERS;
            if !slot.is_token_held(seen & !HAS_WAITERS) {
                if word.compare_exchange(seen, mine, Acquire, Relaxed).is_ok() {
                    table.add_chore(Chore::Rebuild);
                    break;
                }
            } else if word.compare_exchange(seen, seen | HAS_WAITERS, Relaxed, Relaxed).is_ok() {
                sys::thread::wait_on(word, seen | HAS_WAITERS, next_wait(control)?);
            }
        }
        Ok(Self { table, token: slot.token, _turn: turn })
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let word = &self.table.header().lock;
        if std::thread::panicking() || word.load(Relaxed) & !HAS_WAITERS != self.token {
            self.table.add_chore(Chore::Rebuild);
        }
        if word.swap(0, AcqRel) & HAS_WAITERS != 0 {
            sys::thread::wake_one(word);
        }
    }
}
