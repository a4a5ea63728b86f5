//! Makes a recording's calls again, on a resident cache of any size and policy.

use anyhow::Result;
use indicatif::ProgressBar;
use kvloft::{
    cache::{Cache, Evict, Marks, Policy, Query, Sequence},
    key::Selector,
};
use rustc_hash::FxHashMap;

use super::{
    BLOCK_TOKENS, open_cache,
    recording::{Call, Script, overlay},
};

/// A sequence in play.
struct Playing {
    sequence: Sequence,
    keys: Vec<u64>,
    /// How many of its leading blocks it has matched or published.
    held: usize,
    /// It is longer than the keys that are known so far.
    is_guessed: bool,
}

impl Playing {
    /// Grows or forks as the engine's sequence had by the time of a publish.
    fn go_on(&mut self, first: usize, keys: &[u64], length: usize, lets_go: bool) -> Result<()> {
        let fork = overlay(&mut self.keys, first, keys);
        self.held = self.held.min(fork.unwrap_or(usize::MAX));
        if let Some(blocks) = if lets_go { Some(0) } else { fork } {
            self.sequence.trim(self.sequence.n_tokens().min(blocks * BLOCK_TOKENS))?;
        }
        if self.is_guessed || self.sequence.n_tokens() != length * BLOCK_TOKENS + 1 {
            let mut all = self.keys.clone();
            self.is_guessed = all.len() < length;
            all.resize(length.max(self.held), 0);
            self.sequence.set_recorded_keys(&all);
        }
        Ok(())
    }
}

struct Player {
    cache: Cache,
    free: Vec<u32>,
}

impl Player {
    fn begin(&self, keys: &[u64]) -> Result<Playing> {
        let mut sequence = self.cache.sequence_of_ids(&[])?;
        sequence.set_recorded_keys(keys);
        Ok(Playing { sequence, keys: keys.into(), held: 0, is_guessed: false })
    }

    fn acquire(&self, playing: &mut Playing, wanted: usize) -> Result<()> {
        let query = Query { max_tokens: Some(wanted * BLOCK_TOKENS), ..Query::default() };
        let (found, lease) = self.cache.acquire(&playing.sequence, query, &self.cache.control(None))?;
        playing.held = found.n_tokens / BLOCK_TOKENS;
        Ok(lease.lend_to(&playing.sequence)?)
    }

    fn publish(&mut self, playing: &mut Playing, first: usize, end: usize, marks: Marks) -> Result<()> {
        let mut pages = self.free.split_off(self.free.len() - (end - first));
        let placed = self.cache.publish_pages(&playing.sequence, (0, first), &mut pages, marks, None)?;
        let accepted = placed.duplicates + placed.stored;
        self.free.extend(placed.freed.iter().chain(&pages[accepted..]));
        playing.held = playing.held.max(first + accepted);
        Ok(())
    }

    fn make_room(&mut self, left: usize, classes: u64) -> Result<()> {
        let excess = self.cache.usage()?.bytes.saturating_sub(left as u64);
        if excess > 0 {
            self.free.extend(self.cache.evict_pages(&Evict { classes, ..Evict::bytes(excess) }, None)?.pages);
        }
        Ok(())
    }

    fn remove(&mut self, keys: &[u64]) -> Result<()> {
        let (named, control) = (self.begin(keys)?.sequence, self.cache.control(None));
        for block in 0..keys.len() {
            let key = (named.tenant(), named.key(block)?);
            self.free.extend(self.cache.evict(key, &Evict::bytes(0), &control)?.pages);
        }
        Ok(())
    }
}

/// How many blocks the requests find. An engine that evicted for itself keeps as many pages free as it did.
pub fn count_hits(script: &Script, size: usize, policy: Policy, progress: &ProgressBar) -> Result<usize> {
    // The policy learns by its size, so the recorded one is never cut down.
    let capacity = if script.size == Some(size) { size } else { size.min(script.most_blocks) };
    let (cache, free) = open_cache(capacity, script.longest, policy)?;
    let (mut player, mut hits) = (Player { cache, free }, 0);
    // A sequence that has made its last call is let go when the next begins, or the engine held none.
    let (mut playing, mut ended) = (FxHashMap::<usize, Playing>::default(), None);
    for (number, call) in script.calls.iter().enumerate() {
        let (sequence, current) = match *call {
            Call::Begin { sequence } => {
                ended = None;
                (sequence, player.begin(&[])?)
            }
            Call::Acquire { sequence, ref keys, wanted, live } => {
                ended = None;
                let mut current = player.begin(keys)?;
                player.acquire(&mut current, wanted)?;
                hits += current.held;
                progress.inc(1);
                // The engine published nothing because it missed nothing.
                if script.sequences[sequence].last_call == number {
                    let first = current.held;
                    player.publish(&mut current, first, live.max(first), Marks::default())?;
                }
                (sequence, current)
            }
            Call::Publish { sequence, first, ref keys, length, marks, lets_go } => {
                let Some(mut current) = playing.remove(&sequence) else { continue };
                current.go_on(first, keys, length, lets_go)?;
                let from = first.min(current.held);
                player.publish(&mut current, from, first + keys.len(), marks)?;
                (sequence, current)
            }
            Call::MakeRoom { left, classes, has_pins } => {
                ended.take_if(|_| !has_pins);
                player.make_room(
                    left.saturating_add(size).saturating_sub(script.size.unwrap_or(size)),
                    classes,
                )?;
                continue;
            }
            Call::Clear => {
                player.cache.purge(&Selector::default(), &player.cache.control(None))?;
                continue;
            }
            Call::Remove { ref keys } => {
                ended = None;
                player.remove(keys)?;
                continue;
            }
        };
        match script.sequences[sequence].last_call == number {
            true => ended = Some(current),
            false => drop(playing.insert(sequence, current)),
        }
    }
    Ok(hits)
}
