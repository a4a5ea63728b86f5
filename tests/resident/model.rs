//! Every answer is checked against a map of prefixes, and so are two indexes that the events feed.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use kvloft::{
    cache::{
        Cache, Commit, Evict, EvictOutcome, Lease, Marks, Policy, Query, ResidentOptions, ResidentStats,
        Sequence,
    },
    event::{Change, Tier, Worker, encode},
    index::{Index, Options, Position},
    key::{
        Selector, Tenant,
        routing::{Prompt, SeedTerm, Tokens},
    },
};

use crate::{BLOCK_TOKENS, PAGE_BYTES, Path, control, open_with_budget, random_path, salt, sequence, tokens};

const PAGES: u32 = 40;
const CAPACITY: usize = 30;

#[derive(Clone)]
struct Block {
    path: Path,
    parent: Option<u32>,
    marks: Marks,
    is_purged: bool,
}

struct Running {
    sequence: Sequence,
    path: Path,
    held: Vec<u32>,
}

struct Model {
    cache: Cache,
    rng: Rng,
    free: Vec<u32>,
    /// By page.
    blocks: BTreeMap<u32, Block>,
    running: Vec<Running>,
    leases: Vec<(Lease, Vec<u32>)>,
    /// Fed with plain data, and with msgpack.
    indexes: [Index; 2],
}

fn bytes(blocks: usize) -> u64 {
    blocks as u64 * PAGE_BYTES
}

impl Model {
    fn chain(&self, path: &[u8]) -> Vec<u32> {
        let page = |end| self.blocks.iter().find(|(_, it)| !it.is_purged && it.path == path[..=end]);
        (1..path.len()).map_while(|end| page(end).map(|(&page, _)| page)).collect()
    }

    fn leased(&self) -> BTreeSet<u32> {
        self.leases.iter().flat_map(|(_, pages)| pages).copied().collect()
    }

    fn pinned(&self) -> BTreeSet<u32> {
        self.running.iter().flat_map(|it| &it.held).copied().chain(self.leased()).collect()
    }

    fn tails(&self) -> impl Iterator<Item = (u32, &Block)> {
        let kept: BTreeSet<_> =
            self.blocks.values().filter_map(|it| it.parent).chain(self.pinned()).collect();
        self.blocks.iter().filter(move |(page, _)| !kept.contains(page)).map(|(&page, block)| (page, block))
    }

    /// Each must be an unpinned tail that is allowed, and the least in order of all such.
    fn take_back(&mut self, pages: &[u32], is_allowed: impl Fn(&Block) -> bool) {
        let order = |block: &Block| (!block.is_purged).then_some(block.marks.priority);
        for page in pages {
            let allowed: BTreeMap<_, _> =
                self.tails().filter(|(_, it)| it.is_purged || is_allowed(it)).collect();
            assert_eq!(Some(order(allowed[page])), allowed.values().map(|block| order(block)).min());
            self.blocks.remove(page);
            self.free.push(*page);
        }
    }

    fn acquire(&mut self) {
        let path = random_path(&mut self.rng);
        let (sequence, held) = (sequence(&self.cache, &path), self.chain(&path));
        let (found, lease) = self.cache.acquire(&sequence, Query::default(), &control()).unwrap();
        assert_eq!(found.resident_tokens, held.len() * BLOCK_TOKENS);
        if self.rng.u8(..4) == 0 {
            return self.leases.push((lease, held));
        }
        lease.lend_to(&sequence).unwrap();
        self.running.push(Running { sequence, path, held });
    }

    fn publish(&mut self, at: usize) {
        let (path, held) = (self.running[at].path.clone(), self.running[at].held.clone());
        let first = self.rng.usize(..=(held.len() + 1).min(path.len() - 1));
        let count = self.rng.usize(..path.len() - first).min(self.free.len());
        let marks = Marks { classes: self.rng.u64(1..4), priority: self.rng.i8(-1..2) };
        let offered = self.free.split_off(self.free.len() - count);
        let (mut pages, mut chain) = (offered.clone(), self.chain(&path[..=first + count]));
        let placed = self
            .cache
            .publish_pages(&self.running[at].sequence, (0, first), &mut pages, marks, None)
            .unwrap();
        if count == 0 || chain.len() < first || held.iter().any(|page| self.blocks[page].is_purged) {
            assert_eq!(placed, Default::default());
            return self.free.extend(offered);
        }
        let duplicates = chain.len() - first;
        assert_eq!((placed.duplicates, &pages[..duplicates]), (duplicates, &chain[first..]));
        assert_eq!(placed.freed[..placed.freed.len() - placed.displaced], offered[..duplicates]);
        if chain.len() > held.len() {
            self.running[at].held = chain.clone();
        }
        let is_allowed = |block: &Block| block.marks.priority <= marks.priority;
        assert!(placed.displaced <= (self.blocks.len() + count - duplicates).saturating_sub(CAPACITY));
        self.take_back(&placed.freed[duplicates..], is_allowed);
        assert_eq!(placed.stored, (count - duplicates).min(CAPACITY - self.blocks.len()));
        assert!(duplicates + placed.stored == count || !self.tails().any(|(_, it)| is_allowed(it)));
        for page in &chain[first..] {
            let old = &mut self.blocks.get_mut(page).unwrap().marks;
            *old = Marks { classes: old.classes | marks.classes, priority: old.priority.max(marks.priority) };
        }
        for &page in &offered[duplicates..][..placed.stored] {
            let (path, parent) = (path[..chain.len() + 2].to_vec(), chain.last().copied());
            assert!(self.blocks.insert(page, Block { path, parent, marks, is_purged: false }).is_none());
            chain.push(page);
        }
        self.free.extend(offered[..duplicates].iter().chain(&offered[duplicates + placed.stored..]));
        if chain.len() > held.len() {
            self.running[at].held = chain;
        }
    }

    fn evict(&mut self) {
        let rng = &mut self.rng;
        let request = Evict {
            max_bytes: rng.u64(..90),
            classes: rng.u64(1..4),
            protected_bytes: rng.u64(..150),
            commit: rng.choice([Commit::Always, Commit::IfMet]).unwrap(),
            ..Evict::bytes(rng.u64(..50))
        };
        let asked = self.cache.evict_pages(&Evict { commit: Commit::Never, ..request }, None).unwrap();
        let evicted = self.cache.evict_pages(&request, None).unwrap();
        assert_eq!((asked.outcome, asked.bytes, asked.pages.len()), (evicted.outcome, evicted.bytes, 0));
        let is_met = evicted.bytes >= request.target_bytes;
        assert_eq!(evicted.outcome, if is_met { EvictOutcome::Done } else { EvictOutcome::Short });
        if request.commit == Commit::IfMet && !is_met {
            return assert!(evicted.pages.is_empty());
        }
        let is_allowed = |block: &Block| !block.is_purged && block.marks.classes & request.classes != 0;
        let took_live = evicted.pages.iter().any(|page| !self.blocks[page].is_purged);
        self.take_back(&evicted.pages, is_allowed);
        let left = bytes(self.blocks.values().filter(|it| is_allowed(it)).count());
        assert!(evicted.bytes == bytes(evicted.pages.len()) && evicted.bytes <= request.max_bytes);
        assert!(
            !took_live
                || (evicted.bytes < request.target_bytes + PAGE_BYTES && left >= request.protected_bytes)
        );
        let is_at_a_limit =
            evicted.bytes + PAGE_BYTES > request.max_bytes || left < request.protected_bytes + PAGE_BYTES;
        assert!(is_met || is_at_a_limit || !self.tails().any(|(_, it)| is_allowed(it)));
    }

    fn evict_key(&mut self) {
        let path = random_path(&mut self.rng);
        let (sequence, most) = (sequence(&self.cache, &path), self.rng.usize(..9));
        let key = (sequence.tenant(), sequence.key(path.len() - 2).unwrap());
        let request = Evict { max_pages: most, ..Evict::bytes(0) };
        let evicted = self.cache.evict(key, &request, &control()).unwrap();
        let behind = self.blocks.iter().filter(|(_, it)| !it.is_purged && it.path.starts_with(&path));
        let behind: BTreeSet<_> = behind.map(|(&page, _)| page).collect();
        let expected = match behind.len() {
            0 => (EvictOutcome::Missing, 0),
            _ if !behind.is_disjoint(&self.pinned()) => (EvictOutcome::Pinned, 0),
            count if count > most => (EvictOutcome::Short, most),
            count => (EvictOutcome::Done, count),
        };
        assert_eq!((evicted.outcome, evicted.pages.len()), expected);
        for page in evicted.pages {
            assert!(behind.contains(&page) && self.tails().any(|(tail, _)| tail == page));
            self.blocks.remove(&page);
            self.free.push(page);
        }
    }

    fn purge(&mut self) {
        let tenant = self.rng.choice([None, Some(0), Some(1), Some(2)]).unwrap();
        let selector =
            Selector { tenant: tenant.map(|it| Tenant::of(salt(&[it])).unwrap()), ..Selector::default() };
        let meant =
            self.blocks.values_mut().filter(|it| !it.is_purged && tenant.is_none_or(|one| it.path[0] == one));
        let count = meant.fold(0, |count, block| {
            block.is_purged = true;
            count + 1
        });
        assert_eq!(self.cache.purge(&selector, &control()).unwrap(), count);
    }

    /// Trims a sequence, and lets it go on in another way.
    fn regrow(&mut self, at: usize) {
        let (Running { sequence, path, held }, rng) = (&mut self.running[at], &mut self.rng);
        let (kept, more) = (rng.usize(..path.len()), [rng.u8(..2), rng.u8(..2)]);
        sequence.trim(kept * BLOCK_TOKENS).unwrap();
        held.truncate(kept);
        path.splice(kept + 1.., more);
        tokens(&more).chunks(3).for_each(|chunk| sequence.append(chunk, &[]).unwrap());
    }

    fn step(&mut self) {
        let at = (!self.running.is_empty()).then(|| self.rng.usize(..self.running.len()));
        match (self.rng.u8(..100), at) {
            (0, _) => self.purge(),
            (1..6, _) => self.evict_key(),
            (6..12, _) => self.evict(),
            (12..20, _) => drop(self.leases.pop()),
            (20..55, Some(at)) => self.publish(at),
            (55..60, Some(at)) => self.regrow(at),
            (60..63, Some(at)) => {
                let Running { sequence, path, held } = &self.running[at];
                self.running.push(Running {
                    sequence: sequence.fork().unwrap(),
                    path: path.clone(),
                    held: held.clone(),
                });
            }
            (63..85, Some(at)) => drop(self.running.swap_remove(at)),
            _ => self.acquire(),
        }
    }

    fn check_counts(&self) {
        let expected = ResidentStats {
            bytes: bytes(self.blocks.len()),
            pinned_bytes: bytes(self.pinned().len()),
            leased_bytes: bytes(self.leased().len()),
            purged_bytes: bytes(self.blocks.values().filter(|it| it.is_purged).count()),
        };
        assert_eq!(self.cache.usage().unwrap(), expected);
        assert!(self.running.iter().all(|it| it.sequence.pages(0).unwrap()[..] == it.held));
        let mut pages = Vec::from_iter(self.free.iter().chain(self.blocks.keys()).copied());
        pages.sort_unstable();
        assert!(pages.into_iter().eq(0..PAGES));
    }

    fn check_indexes(&mut self) {
        let (changes, worker, [plain, packed]) =
            (self.cache.take_events().unwrap(), Worker::default(), &self.indexes);
        for change in &changes {
            match change {
                Change::Stored(added) => {
                    let hashes = added.hashes().unwrap();
                    plain.insert(worker, Tier::Device, added.parent, &added.ids, Prompt::Hashes(&hashes))
                }
                Change::Removed(ids) => plain.remove(worker, Tier::Device, ids),
                Change::Cleared => plain.clear(worker, &Tier::ALL),
            }
            .unwrap();
        }
        assert_eq!(packed.apply(worker, Position::Unnumbered, &encode(&changes, 0)).unwrap().rejected, 0);
        let live = Vec::from_iter(self.blocks.values().filter(|it| !it.is_purged).map(|it| it.path.clone()));
        for path in live.iter().chain([&random_path(&mut self.rng)]) {
            let (tokens, expected) = (tokens(&path[1..]), self.chain(path).len());
            let found = self.cache.find(&sequence(&self.cache, path), Query::default(), &control()).unwrap();
            assert_eq!(found.n_tokens, expected * BLOCK_TOKENS);
            for index in &self.indexes {
                let (prompt, mut rows) =
                    (Tokens { salt: SeedTerm::salt(salt(path)), ..Tokens::plain(&tokens) }, vec![]);
                index.overlaps(Prompt::Tokens(prompt), &mut rows).unwrap();
                assert_eq!(rows.first().map_or(0, |row| row.blocks[0] as usize), expected);
            }
        }
        for stats in self.indexes.iter().map(|index| index.stats(None).unwrap()) {
            assert_eq!((stats.blocks[0], stats.counters), (live.len(), Default::default()));
        }
    }
}

#[test]
fn the_cache_and_the_indexes_that_it_feeds_agree_with_a_model() {
    for seed in 0..16 {
        let options = ResidentOptions {
            max_bytes: Some(bytes(CAPACITY)),
            policy: if seed % 2 == 0 { Policy::Adaptive } else { Policy::Lru },
            events: true,
            ..ResidentOptions::new(PAGES)
        };
        let mut model = Model {
            cache: open_with_budget(BLOCK_TOKENS, options, Some(u64::MAX)),
            rng: Rng::with_seed(seed),
            free: (0..PAGES).collect(),
            blocks: BTreeMap::new(),
            running: Vec::new(),
            leases: Vec::new(),
            indexes: [(); 2].map(|()| Index::new(Options::new(BLOCK_TOKENS)).unwrap()),
        };
        let mut fullest = 0;
        for _ in 0..3000 {
            model.step();
            model.check_counts();
            fullest = fullest.max(model.blocks.len());
            if model.rng.u8(..4) == 0 {
                model.check_indexes();
            }
        }
        assert_eq!(fullest, CAPACITY, "seed {seed} never filled the cache");
    }
}
