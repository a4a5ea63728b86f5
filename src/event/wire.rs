//! Event batches as vLLM and SGLang publish them, in both the positional and the named form.

use xxhash_rust::xxh3::xxh3_64;

use super::{
    Batch, Event, Group, Stored, Tier, check_stored_blocks, extra_keys,
    msgpack::{Cursor, Item},
};
use crate::{
    Error, Result,
    error::{ensure, error},
    key::routing::SeedTerm,
};

const MAX_BATCH_BYTES: usize = 64 << 20;
const MAX_BATCH_EVENTS: usize = 1 << 20;

/// The names of the positional forms' fields.
const ENVELOPE: &[&str] = &["ts", "events", "data_parallel_rank"];
const STORED: &[&str] = &[
    "type",
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
    "kv_cache_spec_sliding_window",
    "locality",
    "ownership",
];
const REMOVED: &[&str] = &[
    "type",
    "block_hashes",
    "medium",
    "group_idx",
    "kv_cache_spec_kind",
    "kv_cache_spec_sliding_window",
    "locality",
    "ownership",
];
const CLEARED: &[&str] = &["type", "ownership"];

/// The 64-bit form of a block id that came as bytes. All of it counts, so ids that share an end differ.
pub fn block_id(bytes: &[u8]) -> u64 {
    xxh3_64(bytes)
}

/// The length of the first of several batches that lie end to end.
pub fn first_batch_len(bytes: &[u8]) -> Result<usize> {
    let mut from = Cursor(bytes);
    from.skip(1).map(|()| bytes.len() - from.0.len())
}

/// Fails only if the batch as a whole cannot be read. A bad event becomes an [`Event::Bad`].
pub fn decode(payload: &[u8]) -> Result<Batch> {
    let bytes = payload.len();
    ensure!(bytes <= MAX_BATCH_BYTES, Limit, "the batch has {bytes} bytes; the limit is {MAX_BATCH_BYTES}");
    let (mut from, mut rank, mut events) = (Cursor(payload), None, None);
    each_field(&mut from, ENVELOPE, "the batch", |name, from| {
        match name {
            b"events" => events = Some(read_events(from)?),
            b"data_parallel_rank" | b"attn_dp_rank" | b"dp_rank" => rank = number(from.value()?, "the rank")?,
            _ => from.skip(1)?,
        }
        Ok(())
    })?;
    ensure!(from.0.is_empty(), Invalid, "{} bytes follow the batch", from.0.len());
    Ok(Batch { rank, events: events.ok_or_else(|| error!(Invalid, "the batch has no list of events"))? })
}

/// Calls `read` at each value of a map, or of an array whose positions have these names.
#[inline]
fn each_field<'a>(
    from: &mut Cursor<'a>,
    names: &[&str],
    what: &str,
    mut read: impl FnMut(&[u8], &mut Cursor<'a>) -> Result<()>,
) -> Result<()> {
    match from.next()? {
        Item::Array(count) => {
            names.iter().take(count).try_for_each(|name| read(name.as_bytes(), from))?;
            from.skip(count.saturating_sub(names.len()))
        }
        Item::Map(count) => (0..count).try_for_each(|_| match from.value()? {
            Item::Text(name) => read(name, from),
            _ => from.skip(1),
        }),
        _ => Err(error!(Invalid, "{what} is neither a msgpack array nor a map")),
    }
}

fn read_events(from: &mut Cursor<'_>) -> Result<Vec<Event>> {
    let count = array(from, "events")?;
    ensure!(
        count <= MAX_BATCH_EVENTS,
        Limit,
        "the batch has {count} events; the limit is {MAX_BATCH_EVENTS}"
    );
    let mut events = Vec::with_capacity(count.min(1024));
    for _ in 0..count {
        let start = *from;
        events.push(match read_event(from) {
            Ok(event) => event,
            Err(error) => {
                *from = start;
                from.skip(1)?;
                Event::Bad(error.into())
            }
        });
    }
    Ok(events)
}

fn read_tag(mut from: Cursor<'_>) -> Result<&[u8]> {
    let mut tag = Item::Nil;
    match from.next()? {
        Item::Array(1..) => tag = from.next()?,
        Item::Map(count) => {
            for _ in 0..count {
                if from.value()? == Item::Text(b"type") {
                    tag = from.next()?;
                    break;
                }
                from.skip(1)?;
            }
        }
        _ => {}
    }
    if let Item::Text(tag) = tag { Ok(tag) } else { Err(error!(Invalid, "it has no type")) }
}

fn read_event(from: &mut Cursor<'_>) -> Result<Event> {
    let tag = read_tag(*from)?;
    let names = match tag {
        b"BlockStored" => STORED,
        b"BlockRemoved" => REMOVED,
        b"AllBlocksCleared" => CLEARED,
        _ => return from.skip(1).map(|()| Event::Skipped),
    };
    let mut fields = Fields { is_store: tag == b"BlockStored", ..Fields::default() };
    each_field(from, names, "the event", |name, from| fields.read(name, from))?;
    let Some(tier) = tier(fields.medium).filter(|_| !fields.is_foreign) else { return Ok(Event::Skipped) };
    if tag == b"AllBlocksCleared" {
        return Ok(Event::Cleared);
    }
    let Fields { group, parent, lora, eagle, .. } = fields;
    let ids = fields.ids.ok_or_else(|| error!(Invalid, "it has no block_hashes"))?;
    if tag == b"BlockRemoved" {
        return Ok(Event::Removed { tier, group, ids });
    }
    let tokens = fields.tokens.ok_or_else(|| error!(Invalid, "it has no token_ids"))?;
    let extra = fields.extra_keys.map(|keys| extra_keys::read(keys, lora, parent.is_none()));
    let extra = extra.transpose()?.unwrap_or_default();
    let salt = SeedTerm::salt(fields.salt).or(SeedTerm::salt(extra.salt));
    // Before adapters had names on the wire, their blocks must still not pass for the base model's.
    let unnamed = fields.lora_id.map_or(SeedTerm::default(), |id| SeedTerm::lora(id.to_string().as_bytes()));
    let lora = SeedTerm::lora(lora).or(unnamed);
    Ok(Event::Stored(Stored { tier, group, parent, ids, tokens, eagle, lora, salt, media: extra.media }))
}

#[derive(Default)]
struct Fields<'a> {
    is_store: bool,
    ids: Option<Vec<u64>>,
    parent: Option<u64>,
    tokens: Option<Vec<u32>>,
    eagle: bool,
    medium: &'a [u8],
    lora: &'a [u8],
    lora_id: Option<u64>,
    salt: &'a [u8],
    extra_keys: Option<Cursor<'a>>,
    group: Group,
    /// The blocks are not this worker's own.
    is_foreign: bool,
}

impl<'a> Fields<'a> {
    fn read(&mut self, name: &[u8], from: &mut Cursor<'a>) -> Result<()> {
        match name {
            b"block_hashes" => self.ids = Some(read_ids(from, self.is_store)?),
            b"token_ids" => self.tokens = Some(read_tokens(from, &mut self.eagle)?),
            _ => {
                let start = *from;
                return self.set(name, from.value()?, start);
            }
        }
        Ok(())
    }

    fn set(&mut self, name: &[u8], value: Item<'a>, mut start: Cursor<'a>) -> Result<()> {
        match (name, value) {
            (_, Item::Nil) => {}
            (b"parent_block_hash", _) => self.parent = Some(id(value, "parent_block_hash")?),
            (b"medium", _) => self.medium = text(value, "medium")?,
            (b"cache_salt", _) => self.salt = text(value, "cache_salt")?,
            (b"lora_id", Item::Unsigned(id @ 1..)) => self.lora_id = Some(id),
            // SGLang's positional form has a map with the salt where vLLM's has the name.
            (b"lora_name", Item::Map(_)) => each_field(&mut start, &[], "lora_name", |name, from| {
                match (name, from.value()?) {
                    (b"cache_salt", Item::Text(salt)) => self.salt = salt,
                    (b"lora_name", Item::Text(lora)) => self.lora = lora,
                    _ => {}
                }
                Ok(())
            })?,
            (b"lora_name", _) => self.lora = text(value, "lora_name")?,
            (b"extra_keys", _) => self.extra_keys = Some(start),
            (b"group_idx", Item::Unsigned(_)) => self.group.number = number(value, "group_idx")?,
            (b"kv_cache_spec_kind", Item::Text(kind)) => {
                let keeps_prefix =
                    matches!(kind, b"full_attention" | b"mla_attention" | b"sink_full_attention");
                self.group.keeps_prefix = Some(keeps_prefix);
            }
            (b"locality", Item::Text(locality)) => self.is_foreign |= locality != b"LOCAL",
            // The engine's own blocks name no owner.
            (b"ownership", Item::Text(_)) => self.is_foreign = true,
            _ => {}
        }
        Ok(())
    }
}

/// `None` for storage that all workers share, and for names that are unknown.
fn tier(medium: &[u8]) -> Option<Tier> {
    match medium {
        b"" | b"GPU" | b"DEVICE" => Some(Tier::Device),
        b"CPU" | b"CPU_PINNED" | b"CPU_TIER1" => Some(Tier::Host),
        b"CPU_TIER2" | b"DISK" | b"NVME" | b"STORAGE" => Some(Tier::Disk),
        _ => None,
    }
}

fn array(from: &mut Cursor<'_>, name: &str) -> Result<usize> {
    if let Item::Array(count) = from.next()? {
        Ok(count)
    } else {
        Err(error!(Invalid, "{name} is not a list"))
    }
}

fn text<'a>(item: Item<'a>, name: &str) -> Result<&'a [u8]> {
    if let Item::Text(text) = item { Ok(text) } else { Err(error!(Invalid, "{name} is not text")) }
}

fn number<T: TryFrom<u64>>(item: Item<'_>, name: &str) -> Result<Option<T>> {
    match item {
        Item::Nil => Ok(None),
        Item::Unsigned(value) => {
            T::try_from(value).map(Some).map_err(|_| error!(Invalid, "{name} is {value}, which is too large"))
        }
        _ => Err(error!(Invalid, "{name} is not an unsigned integer")),
    }
}

#[inline]
fn id(item: Item<'_>, name: &str) -> Result<u64> {
    match item {
        Item::Unsigned(id) => Ok(id),
        Item::Negative(id) => Ok(id.cast_unsigned()),
        Item::Bytes(id) | Item::Text(id) => Ok(block_id(id)),
        _ => Err(error!(Invalid, "{name} is not an integer, bytes or text")),
    }
}

/// A number takes up to eight times the room that it had on the wire.
fn room_for<T>(count: usize, name: &str) -> Result<Vec<T>> {
    let mut list = Vec::new();
    list.try_reserve_exact(count).map_err(|cause| Error::io(format_args!("hold {name}"), cause))?;
    Ok(list)
}

fn read_ids(from: &mut Cursor<'_>, is_store: bool) -> Result<Vec<u64>> {
    let count = array(from, "block_hashes")?;
    if is_store {
        check_stored_blocks(count)?;
    }
    let mut ids = room_for(count, "block_hashes")?;
    for _ in 0..count {
        ids.push(id(from.next()?, "an id in block_hashes")?);
    }
    Ok(ids)
}

/// EAGLE sends each token paired with the next. They come out flat, so one longer than the list.
fn read_tokens(from: &mut Cursor<'_>, eagle: &mut bool) -> Result<Vec<u32>> {
    let token = |from: &mut Cursor<'_>| {
        number(from.next()?, "a token")?.ok_or_else(|| error!(Invalid, "a token is nil"))
    };
    let count = array(from, "token_ids")?;
    let mut tokens = room_for(count + 1, "token_ids")?;
    *eagle = count > 0 && { *from }.next()? == Item::Array(2);
    if *eagle {
        for _ in 0..count {
            ensure!(from.next()? == Item::Array(2), Invalid, "token_ids mixes pairs with other values");
            tokens.pop();
            tokens.extend([token(from)?, token(from)?]);
        }
        return Ok(tokens);
    }
    loop {
        from.small_numbers(count, &mut tokens);
        if tokens.len() == count {
            return Ok(tokens);
        }
        tokens.push(token(from)?);
    }
}
