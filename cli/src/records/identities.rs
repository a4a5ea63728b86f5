//! Finds the fields in which the identities of a file's caches differ.

use std::collections::{BTreeMap, BTreeSet};

use kvloft::records::record::CacheConfig;

/// A new identity is compared with this many of the latest.
const COMPARED: usize = 64;

#[derive(serde::Serialize)]
pub struct Difference {
    pub field: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

/// An identity that shares no state with the earlier one that is most like it.
#[derive(serde::Serialize)]
pub struct Change {
    pub session: u64,
    pub earlier_session: u64,
    pub fields: Vec<Difference>,
}

type Fields = BTreeMap<String, String>;

#[derive(Default)]
pub struct Identities {
    seen: BTreeSet<String>,
    firsts: Vec<(u64, Fields)>,
    pub changes: Vec<Change>,
}

fn differences(before: &Fields, after: &Fields) -> Vec<Difference> {
    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let differing = names.into_iter().filter(|&name| before.get(name) != after.get(name));
    let describe = |name: &String| Difference {
        field: name.clone(),
        before: before.get(name).cloned(),
        after: after.get(name).cloned(),
    };
    differing.map(describe).collect()
}

impl Identities {
    pub fn add(&mut self, session: u64, cache: CacheConfig) {
        if !self.seen.insert(cache.identity) {
            return;
        }
        let mut fields = cache.fields;
        let own = [("block_tokens", cache.block_tokens.to_string()), ("shards", cache.shards.to_string())];
        let own = own.into_iter().chain([("spaces", cache.spaces)]);
        fields.extend(own.map(|(name, value)| (format!("kvloft's {name}"), value)));
        // Two caches of one process are two models.
        let others = self.firsts.iter().rev().filter(|(earlier, _)| *earlier != session).take(COMPARED);
        let changes = others.map(|(earlier, before)| Change {
            session,
            earlier_session: *earlier,
            fields: differences(before, &fields),
        });
        self.changes.extend(changes.min_by_key(|change| change.fields.len()));
        self.firsts.push((session, fields));
    }
}
