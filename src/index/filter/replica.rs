//! Copies of other sites' filters, one in each lane.

use super::{
    address::Home,
    lanes::{LANES, Lanes, each_lane},
    message::{CHANGE_BYTES, Header, Kind},
};
use crate::{
    Result,
    error::{ensure, error},
    index::lock::{Editor, SplitLock},
    key::routing::{HashSource, LazyHashes, Prompt, chain, check_block_tokens},
};

/// How many blocks are addressed before the lanes are probed for them. It starts small, since most matches
/// are short, and grows, so that a long one seldom waits for memory.
const FIRST_PROBE_BLOCKS: usize = 16;
const MAX_PROBE_BLOCKS: usize = 64;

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
    lock: SplitLock<[Option<Header>; LANES], Lanes>,
    block_tokens: usize,
    seed: u64,
}

impl Replica {
    pub fn new(block_tokens: usize, seed: u64) -> Result<Self> {
        check_block_tokens(block_tokens)?;
        Ok(Self { lock: SplitLock::new([None; LANES], Lanes::default()), block_tokens, seed })
    }

    /// Takes a filter's message. One that was seen before is ignored. After an error the lane is offline
    /// until it gets a snapshot.
    pub fn apply(&self, lane: usize, message: &[u8]) -> Result<()> {
        self.change_lane(lane, |last, lanes| {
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
                (Kind::Snapshot, _) => install(lanes, lane, body)?,
                (_, None) => return Err(error!(Stale, "it has no snapshot of this filter")),
                (_, Some(last)) if header.sequence <= last.sequence => return Ok(Some(last)),
                (Kind::Delta, Some(last)) if header.sequence == last.sequence + 1 => {
                    patch(lanes, lane, body)?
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
        change: impl FnOnce(Option<Header>, &mut Editor<'_, Lanes>) -> Result<Option<Header>>,
    ) -> Result<()> {
        ensure!(lane < LANES, Limit, "the lane is {lane}, and a replica has lanes 0 to {}", LANES - 1);
        self.lock.write(|headers, mut lanes| {
            let result = change(headers[lane], &mut lanes);
            headers[lane] = result.as_ref().ok().copied().flatten();
            if headers[lane].is_none() {
                lanes.edit(|lanes| lanes.take_offline(lane));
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
        let lanes = self.lock.read()?;
        let online = lanes.online();
        let mut matches = LaneMatches { online, blocks: [0; LANES] };
        let mut homes = [Home::default(); MAX_PROBE_BLOCKS];
        let (mut matching, mut depth, mut link) = (online, 0, None);
        while matching != 0 {
            // Long matches are mostly one lane's. Its buckets load while the chain is computed.
            let likely = matching.trailing_zeros() as usize;
            let (wanted, mut ready) = ((depth / 4).clamp(FIRST_PROBE_BLOCKS, MAX_PROBE_BLOCKS), 0);
            while ready < wanted
                && let hashes @ [_, ..] = prompt.at(depth + ready)
            {
                for (home, &hash) in homes[ready..wanted].iter_mut().zip(hashes) {
                    *home = Home::of(*link.insert(chain(link, hash)), self.seed);
                    lanes.prefetch(likely, home.bucket(lanes.bucket_count(likely)));
                }
                ready = wanted.min(ready + hashes.len());
            }
            let homes = &homes[..ready];
            for lane in each_lane(matching) {
                let found = lanes.leading_hits(lane, homes, self.seed);
                matches.blocks[lane] += found as u32;
                matching &= !(u32::from(found < wanted) << lane);
            }
            depth += homes.len();
        }
        Ok(matches)
    }
}

fn install(lanes: &mut Editor<'_, Lanes>, lane: usize, body: &[u8]) -> Result<()> {
    let next = lanes.with_snapshot(lane, body.as_chunks().0)?;
    // The old table is freed after the edit, when readers no longer wait.
    lanes.edit(|lanes| std::mem::replace(lanes, next));
    Ok(())
}

fn patch(lanes: &mut Editor<'_, Lanes>, lane: usize, body: &[u8]) -> Result<()> {
    let changes = body.as_chunks::<CHANGE_BYTES>().0.iter().map(|change| {
        let [number, low, high]: [u32; 3] = bytemuck::cast(*change);
        (number as usize, u64::from(low) | u64::from(high) << 32)
    });
    for (number, _) in changes.clone() {
        ensure!(number < lanes.bucket_count(lane), Damaged, "the delta names a bucket that does not exist");
        lanes.prefetch(lane, number);
    }
    lanes.edit(|lanes| changes.for_each(|(number, bucket)| lanes.set(lane, number, bucket)));
    Ok(())
}
