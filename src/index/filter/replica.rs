//! Copies of other sites' filters, one in each lane.

use super::{
    address::{Address, Bucket, slots_with},
    message::{CHANGE_BYTES, Header, Kind},
};
use crate::{
    Result,
    error::{ensure, error},
    index::{
        lock::{Editor, SplitLock},
        prefetch::prefetch,
    },
    key::routing::{HashSource, LazyHashes, Prompt, chain, check_block_tokens},
};

pub const LANES: usize = 16;
/// How many blocks are addressed before the lanes are probed for them.
const PROBE_BLOCKS: usize = 16;

/// Each lane's buckets. An offline lane has none.
type Tables = [Vec<Bucket>; LANES];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneMatches {
    /// A bit for each lane that is online.
    pub online: u32,
    /// Leading blocks that each lane's filter has.
    pub blocks: [u32; LANES],
}

/// Any number of threads may use it at once. A query never sees half a message.
pub struct Replica {
    /// The private part is the header of each online lane's last message.
    lock: SplitLock<[Option<Header>; LANES], Tables>,
    block_tokens: usize,
    seed: u64,
}

impl Replica {
    pub fn new(block_tokens: usize, seed: u64) -> Result<Self> {
        check_block_tokens(block_tokens)?;
        Ok(Self { lock: SplitLock::new([None; LANES], Tables::default()), block_tokens, seed })
    }

    /// Takes a filter's message. One that was seen before is ignored. After an error the lane is offline
    /// until it gets a snapshot.
    pub fn apply(&self, lane: usize, message: &[u8]) -> Result<()> {
        self.change_lane(lane, |last, tables| {
            let (header, kind, body) = Header::decode(message)?;
            ensure!(
                header.seed == self.seed,
                Mismatch,
                "the filter's seed is {:#x}, and the replica's is {:#x}",
                header.seed,
                self.seed
            );
            let last = last.filter(|last| Header { sequence: header.sequence, ..*last } == header);
            match (kind, last) {
                (Kind::Snapshot, Some(last)) if header.sequence < last.sequence => return Ok(Some(last)),
                (Kind::Snapshot, _) => replace(tables, lane, bytemuck::pod_collect_to_vec(body)),
                (_, None) => return Err(error!(Stale, "it has no snapshot of this filter")),
                (_, Some(last)) if header.sequence <= last.sequence => return Ok(Some(last)),
                (Kind::Delta, Some(last)) if header.sequence == last.sequence + 1 => {
                    patch(tables, lane, body)?
                }
                (_, Some(last)) => return Err(error!(Stale, "delta {} is missing", last.sequence + 1)),
            }
            Ok(Some(header))
        })
    }

    /// Takes a lane offline, as when its site has gone.
    pub fn retire(&self, lane: usize) -> Result<()> {
        self.change_lane(lane, |_, _| Ok(None))
    }

    fn change_lane(
        &self,
        lane: usize,
        change: impl FnOnce(Option<Header>, &mut Editor<'_, Tables>) -> Result<Option<Header>>,
    ) -> Result<()> {
        ensure!(lane < LANES, Limit, "the lane is {lane}, and a replica has lanes 0 to {}", LANES - 1);
        self.lock.write(|headers, mut tables| {
            let result = change(headers[lane], &mut tables);
            headers[lane] = result.as_ref().ok().copied().flatten();
            if headers[lane].is_none() {
                replace(&mut tables, lane, Vec::new());
            }
            result.map(drop).map_err(|error| error.within(format_args!("lane {lane} is offline")))
        })?
    }

    /// Hashes only as far as some lane matches, and allocates nothing.
    pub fn query(&self, prompt: Prompt<'_>) -> Result<LaneMatches> {
        match prompt {
            Prompt::Hashes(mut hashes) => self.probe(&mut hashes),
            Prompt::Tokens(tokens) => self.probe(&mut LazyHashes::new(tokens, self.block_tokens)?),
        }
    }

    /// Every block is probed, so a hole ends a match. Jumping ahead would pass over it.
    fn probe(&self, prompt: &mut impl HashSource) -> Result<LaneMatches> {
        let tables = self.lock.read()?;
        let online = (0..LANES).fold(0, |bits, lane| bits | u32::from(!tables[lane].is_empty()) << lane);
        let mut matches = LaneMatches { online, blocks: [0; LANES] };
        let mut addresses = [Address::default(); PROBE_BLOCKS];
        let (mut matching, mut depth, mut link) = (online, 0, None);
        while matching != 0 {
            let hashes = prompt.at(depth);
            let addresses = &mut addresses[..hashes.len().min(PROBE_BLOCKS)];
            if addresses.is_empty() {
                break;
            }
            // Long matches are mostly one lane's. Its buckets load while the chain is computed.
            let likely = &tables[matching.trailing_zeros() as usize];
            for (address, &hash) in addresses.iter_mut().zip(hashes) {
                *address = Address::of(*link.insert(chain(link, hash)), self.seed);
                address
                    .buckets(likely.len())
                    .into_iter()
                    .for_each(|at| prefetch(likely.as_ptr().wrapping_add(at)));
            }
            let mut lanes = matching;
            while lanes != 0 {
                let lane = lanes.trailing_zeros() as usize;
                let found = addresses.iter().take_while(|&&address| contains(&tables[lane], address)).count();
                matches.blocks[lane] += found as u32;
                matching &= !(u32::from(found < addresses.len()) << lane);
                lanes &= lanes - 1;
            }
            depth += addresses.len();
        }
        Ok(matches)
    }
}

#[inline]
fn contains(table: &[Bucket], address: Address) -> bool {
    let [first, second] = address.buckets(table.len());
    slots_with(table[first], address.fingerprint) | slots_with(table[second], address.fingerprint) != 0
}

fn replace(tables: &mut Editor<'_, Tables>, lane: usize, table: Vec<Bucket>) {
    // The old table is freed after the edit, when readers no longer wait.
    tables.edit(|tables| std::mem::replace(&mut tables[lane], table));
}

fn patch(tables: &mut Editor<'_, Tables>, lane: usize, body: &[u8]) -> Result<()> {
    let changes = body.as_chunks::<CHANGE_BYTES>().0.iter().map(|change| {
        let [number, low, high]: [u32; 3] = bytemuck::cast(*change);
        (number as usize, u64::from(low) | u64::from(high) << 32)
    });
    for (number, _) in changes.clone() {
        let bucket = tables[lane].get(number).ok_or_else(|| error!(Damaged, "the delta names no bucket"))?;
        prefetch(bucket);
    }
    tables.edit(|tables| changes.for_each(|(number, bucket)| tables[lane][number] = bucket));
    Ok(())
}
