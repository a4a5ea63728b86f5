//! What a basic session lost to eviction. The policy remembers the keys that it evicted lately, and a counter
//! says how many of them were stored again.

use std::collections::BTreeMap;

use kvloft::records::{
    Record,
    record::{CacheConfig, Count},
};

/// A session's caches, and its tiers' labels.
#[derive(Default)]
pub struct Setup {
    caches: BTreeMap<u32, CacheConfig>,
    tiers: BTreeMap<u32, String>,
}

impl Setup {
    pub fn add(&mut self, record: &Record) {
        match record {
            Record::Cache(cache) => drop(self.caches.insert(cache.handle, (**cache).clone())),
            Record::Tier(tier) => drop(self.tiers.insert(tier.handle, tier.tier.clone())),
            _ => {}
        }
    }

    /// The series that counts a cache's returns, and the most of them that one block can be. Only the last
    /// tier counts, since what returns to a faster one may have been read from it.
    fn series<'a>(&'a self, cache: &'a CacheConfig) -> Option<((&'static str, &'a str), u64)> {
        let Some(last) = cache.tiers.last() else {
            return Some((("kvloft_cache_returned_blocks_total", &cache.identity), 1));
        };
        let spaces = cache.layout.iter().filter(|space| space.kind.is_paged()).count().max(1);
        let objects = spaces as u64 * u64::from(cache.shards.max(1));
        Some((("kvloft_tier_returned_objects_total", self.tiers.get(last)?), objects))
    }

    pub fn evicted_tokens(&self, counts: &[Count]) -> u64 {
        let of = |cache| self.series(cache).map(|(series, objects)| (series, (cache, objects)));
        let by_series: BTreeMap<_, _> = self.caches.values().filter_map(of).collect();
        let tokens = counts.iter().filter_map(|count| {
            let (cache, objects) = by_series.get(&(&*count.name, &**count.labels.values().next()?))?;
            Some(count.value.saturating_mul(cache.block_tokens.into()) / objects)
        });
        tokens.fold(0, u64::saturating_add)
    }
}
