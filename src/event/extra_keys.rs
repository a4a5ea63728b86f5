//! vLLM's `extra_keys`: for each block, an untagged list of the adapter's name, media, and the salt.

use super::msgpack::{Cursor, Item};
use crate::{
    Result,
    key::routing::{BlockMedia, media_hash},
};

/// Dynamo's vLLM worker puts this before the salt that its router hashed.
const DYNAMO_SALT_PREFIX: &[u8] = b"dynamo-cache-salt:";

/// Dynamo's vLLM worker names media by 16 hex digits and 48 zeros, which is never a salt.
fn is_dynamo_media(text: &[u8]) -> bool {
    text.strip_suffix(&[b'0'; 48])
        .is_some_and(|hash| hash.len() == 16 && hash.iter().all(u8::is_ascii_hexdigit))
}

#[derive(Default)]
pub(super) struct ExtraKeys<'a> {
    pub(super) salt: &'a [u8],
    pub(super) media: Vec<BlockMedia>,
}

/// `starts_prompt` says that the first block has no parent, since only such a block carries the salt.
pub(super) fn read<'a>(mut from: Cursor<'a>, lora: &[u8], starts_prompt: bool) -> Result<ExtraKeys<'a>> {
    let mut keys = ExtraKeys::default();
    let Item::Array(blocks) = from.next()? else { return Ok(keys) };
    // The first block's last bare text, and its place among the media.
    let mut last_text = None;
    for block in 0..blocks as u64 {
        let mut items = from;
        from.skip(1)?;
        let Item::Array(count) = items.next()? else { continue };
        for position in 0..count {
            let mut inside = items;
            let identifier = match items.value()? {
                Item::Text(text) if position == 0 && text == lora => continue,
                Item::Text(text) => {
                    if block == 0 && starts_prompt && !is_dynamo_media(text) {
                        last_text = Some((text, keys.media.len()));
                    }
                    text
                }
                // The digest of prompt embeddings, whose tokens say nothing.
                Item::Bytes(digest) => digest,
                // An identifier and its offset.
                Item::Array(1..) => match inside.next().and_then(|_| inside.next())? {
                    Item::Text(identifier) => identifier,
                    _ => continue,
                },
                _ => continue,
            };
            keys.media.push(BlockMedia { block, hash: media_hash(identifier) });
        }
    }
    // Older versions name media by a bare text too. That shows when it goes on into the next block.
    if let Some((text, at)) = last_text
        && !keys.media.contains(&BlockMedia { block: 1, hash: keys.media[at].hash })
    {
        keys.media.remove(at);
        keys.salt = text.strip_prefix(DYNAMO_SALT_PREFIX).unwrap_or(text);
    }
    Ok(keys)
}
