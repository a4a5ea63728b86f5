//! What the resident cache says of its blocks: as plain data, and as a batch in vLLM's named form.

use std::{sync::Arc, time::SystemTime};

use rmp::encode::{self as pack, ByteBuf};

use crate::{
    Result,
    key::routing::{BlockMedia, SeedTerm, Tokens},
};

/// How routers spell a scope. An empty text is none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    pub adapter: String,
    pub salt: String,
}

/// A chain of blocks that follows `parent`, or starts a prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Added {
    pub parent: Option<u64>,
    pub ids: Vec<u64>,
    pub tokens: Vec<u32>,
    /// In block order, counted from the first of these blocks.
    pub media: Vec<BlockMedia>,
    pub route: Option<Arc<Route>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Stored(Added),
    /// Tails first.
    Removed(Vec<u64>),
    Cleared,
}

impl Added {
    fn block_tokens(&self) -> usize {
        self.tokens.len() / self.ids.len().max(1)
    }

    fn adapter(&self) -> &str {
        self.route.as_ref().map_or("", |route| &route.adapter)
    }

    fn salt(&self) -> &str {
        self.route.as_ref().map_or("", |route| &route.salt)
    }

    /// The routing hash of each block, as the index takes them.
    pub fn hashes(&self) -> Result<Vec<u64>> {
        let (lora, salt) =
            (SeedTerm::lora(self.adapter().as_bytes()), SeedTerm::salt(self.salt().as_bytes()));
        Tokens { tokens: &self.tokens, lora, salt, media: &self.media, eagle: false }
            .hashes(self.block_tokens())
    }
}

/// Writing to memory cannot fail, so the results are dropped.
struct Packer(ByteBuf);

impl Packer {
    fn array(&mut self, count: usize) -> &mut Self {
        let _ = pack::write_array_len(&mut self.0, count as u32);
        self
    }

    fn event(&mut self, kind: &str, fields: u32) -> &mut Self {
        let _ = pack::write_map_len(&mut self.0, fields + 1);
        self.text("type").text(kind)
    }

    /// An empty text is nil.
    fn text(&mut self, text: &str) -> &mut Self {
        if text.is_empty() {
            return self.number(None);
        }
        let _ = pack::write_str(&mut self.0, text);
        self
    }

    fn number(&mut self, number: Option<u64>) -> &mut Self {
        match number {
            Some(number) => drop(pack::write_uint(&mut self.0, number)),
            None => drop(pack::write_nil(&mut self.0)),
        }
        self
    }

    fn numbers<T: Copy + Into<u64>>(&mut self, numbers: &[T]) -> &mut Self {
        numbers.iter().fold(self.array(numbers.len()), |packer, &number| packer.number(Some(number.into())))
    }

    fn stored(&mut self, added: &Added) {
        self.event("BlockStored", 9).text("block_hashes").numbers(&added.ids);
        self.text("parent_block_hash").number(added.parent).text("token_ids").numbers(&added.tokens);
        self.text("block_size").number(Some(added.block_tokens() as u64)).text("lora_id").number(None);
        self.text("medium").text("GPU").text("lora_name").text(added.adapter());
        self.text("cache_salt").text(added.salt()).text("extra_keys");
        if added.media.is_empty() {
            self.number(None);
            return;
        }
        self.array(added.ids.len());
        let mut rest = added.media.as_slice();
        for block in 0..added.ids.len() as u64 {
            let here;
            (here, rest) = rest.split_at(rest.partition_point(|media| media.block == block));
            self.array(here.len());
            // Dynamo takes an identifier for media only in this padded form, and ignores the offset.
            for media in here {
                self.array(2).text(&format!("{:016x}{:048}", media.hash, 0)).number(Some(0));
            }
        }
    }
}

/// One batch from a data-parallel rank, stamped with the time of day.
pub fn encode(changes: &[Change], rank: u32) -> Vec<u8> {
    let mut packer = Packer(ByteBuf::new());
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let _ = pack::write_f64(&mut packer.array(3).0, seconds);
    packer.array(changes.len());
    for change in changes {
        match change {
            Change::Stored(added) => packer.stored(added),
            Change::Removed(ids) => {
                packer.event("BlockRemoved", 2).text("block_hashes").numbers(ids).text("medium").text("GPU");
            }
            Change::Cleared => {
                packer.event("AllBlocksCleared", 0);
            }
        }
    }
    packer.number(Some(rank.into()));
    packer.0.into_vec()
}
