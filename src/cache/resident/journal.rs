//! The events that the engine has not yet taken.

use std::ops::Range;

use super::tree::halves;
use crate::{
    Result,
    cache::sequence::Content,
    error::ensure,
    event::{Added, Change},
    key::{Digest, Key, routing::BlockMedia},
};

/// Past this a publish is refused, since a dropped event would leave every index wrong. Encoded, they must
/// still fit in a batch that an index takes.
const MAX_BYTES: usize = 32 << 20;

pub struct Journal {
    changes: Vec<Change>,
    /// Of the stores alone: removals can be no more than the stores and the blocks that were resident.
    bytes: usize,
}

fn id(key: Key) -> u64 {
    halves(key)[0]
}

impl Journal {
    /// It begins with a clear, so that an index forgets what the engine held before a restart.
    pub fn new() -> Self {
        Self { changes: vec![Change::Cleared], bytes: 0 }
    }

    pub fn check_room(&self) -> Result<()> {
        ensure!(self.bytes < MAX_BYTES, Busy, "{} bytes of events are waiting; take them first", self.bytes);
        Ok(())
    }

    pub fn stored(&mut self, content: &Content, digests: &[Digest], blocks: Range<usize>) {
        let (chain, size) = (&content.chain, content.chain.block_tokens() as u64);
        let (first, end) = (blocks.start as u64, blocks.end as u64);
        let mut media = Vec::new();
        for item in chain.media_near(first * size..end * size) {
            let hash = u64::from_be_bytes(std::array::from_fn(|at| item.digest[at]));
            let touched =
                first.max(item.position / size)..end.min((item.position + item.n_tokens).div_ceil(size));
            media.extend(touched.map(|block| BlockMedia { block: block - first, hash }));
        }
        media.sort_by_key(|media| media.block);
        let added = Added {
            parent: digests[..blocks.start].last().map(|digest| id(digest.into())),
            ids: digests[blocks].iter().map(|digest| id(digest.into())).collect(),
            tokens: chain.tokens()[(first * size) as usize..(end * size) as usize].to_vec(),
            media,
            route: content.route.clone(),
        };
        let route = content.route.as_ref().map_or(0, |route| route.adapter.len() + route.salt.len());
        self.bytes += 2 * size_of::<Change>() + route;
        self.bytes += size_of_val(&*added.ids) + size_of_val(&*added.tokens) + size_of_val(&*added.media);
        self.changes.push(Change::Stored(added));
    }

    pub fn removed(&mut self, key: Key) {
        match self.changes.last_mut() {
            Some(Change::Removed(ids)) => ids.push(id(key)),
            _ => self.changes.push(Change::Removed(vec![id(key)])),
        }
    }

    pub fn take(&mut self) -> Vec<Change> {
        self.bytes = 0;
        std::mem::take(&mut self.changes)
    }
}
