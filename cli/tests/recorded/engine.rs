//! An engine that serves seeded chats through any kind of cache, and counts its hits.

use std::{collections::VecDeque, ops::Range, path::Path, sync::Arc};

use fastrand::Rng;
use kvloft::{
    cache::{
        Accept, Address, Cache, CacheOptions, Contents, Evict, Lease, Marks, Offload, PageSet, Policy,
        Publish, Published, Query, ResidentOptions, Sequence, Step, Subject,
    },
    key::{Name, Scope, Selector, Space, SpaceKind, Tenant},
    memory::{Plane, Pool, Region},
    op::Control,
    store::{Batch, Item, Store, StoreOptions},
};

use crate::{BLOCK, PATIENCE, open, tokens};

const PAGE_BYTES: u64 = 4096;
const WINDOW_BLOCKS: usize = 3;
const LONGEST_CHAT: usize = 24;
const SALTS: [&[u8]; 3] = [b"", b"one", b"two"];

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub kinds: &'static [SpaceKind],
    /// Of the first space, if the cache has resident pages.
    pub blocks: Option<u32>,
    /// The engine evicts this many pages at least. With 0, a publish displaces.
    pub evicts: usize,
    pub offload: Offload,
    pub tier_kib: &'static [u64],
    pub tier_objects: u32,
    pub shards: u32,
    pub policy: Policy,
    /// Steps are reported, some are lossy, and requests accept different state.
    pub has_variants: bool,
    /// Requests overlap, fork and give up, and state is purged, evicted by name and rejected.
    pub is_unruly: bool,
}

impl Default for Setup {
    fn default() -> Self {
        let (blocks, evicts, offload, tier_kib, policy, has_variants, is_unruly) = Default::default();
        Self {
            kinds: &[SpaceKind::Paged],
            tier_objects: 150,
            shards: 1,
            blocks,
            evicts,
            offload,
            tier_kib,
            policy,
            has_variants,
            is_unruly,
        }
    }
}

/// What outlasts an engine's restart.
pub struct Traffic {
    random: Rng,
    chats: Vec<(usize, Vec<u32>)>,
    pub hits: u64,
}

impl Traffic {
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), chats: Vec::new(), hits: 0 }
    }

    /// Some chats are popular, some come back once, and the rest are new.
    fn next_chat(&mut self) -> (usize, Vec<u32>) {
        let (random, chats) = (&mut self.random, &self.chats);
        let earlier = match random.u8(..10) {
            0..3 => chats.get(random.usize(..12)),
            3..6 => chats.iter().rev().nth(random.usize(..100)),
            _ => None,
        };
        let earlier = earlier.filter(|(_, chat)| chat.len() < LONGEST_CHAT).cloned();
        let (tenant, mut chat) = earlier.unwrap_or((random.usize(..SALTS.len()), vec![0]));
        chat.extend((0..random.usize(..5)).map(|_| random.u32(..)));
        (tenant, chat)
    }
}

pub struct Engine {
    /// Sequences and leases that have not ended yet.
    lingering: VecDeque<(Sequence, Option<Arc<Lease>>)>,
    cache: Cache,
    setup: Setup,
    free: Vec<Vec<u32>>,
    control: Control,
}

impl Engine {
    pub fn open(setup: Setup, directory: &Path) -> Self {
        let tier = |(tier, kib)| {
            format!(
                "{}/{tier}?size={kib}KiB&objects={}&policy={}",
                directory.display(),
                setup.tier_objects,
                setup.policy
            )
        };
        let url = Vec::from_iter(setup.tier_kib.iter().enumerate().map(tier)).join(";");
        let store = (!url.is_empty()).then(|| Store::connect(url, StoreOptions::default()).unwrap());
        let n_pages = |(space, kind): (usize, &SpaceKind)| match (setup.blocks.unwrap_or(1), kind) {
            (blocks, SpaceKind::Paged) if space == 0 && setup.evicts == 0 => blocks + 2 * LONGEST_CHAT as u32,
            (blocks, SpaceKind::Recurrent) => blocks.div_ceil(4),
            (blocks, _) => blocks,
        };
        let n_pages = Vec::from_iter(setup.kinds.iter().enumerate().map(n_pages));
        let pool = |&n_pages: &u32| {
            let region = Region::allocate(n_pages as usize * PAGE_BYTES as usize).unwrap();
            PageSet::of_pool(
                Pool::new(vec![Plane::new(&region, 0, PAGE_BYTES, PAGE_BYTES, 0)], n_pages).unwrap(),
            )
        };
        let resident = setup.blocks.map(|blocks| ResidentOptions {
            max_bytes: (setup.kinds[0] == SpaceKind::Paged).then_some(u64::from(blocks) * PAGE_BYTES),
            offload: setup.offload,
            policy: setup.policy,
            ..ResidentOptions::of(n_pages.iter().map(pool).collect())
        });
        let space = |&kind| {
            let window = if kind == SpaceKind::Window { WINDOW_BLOCKS * BLOCK + 1 } else { 0 };
            Space { window_tokens: window as u32, ..Space::of(kind) }
        };
        let (spaces, shards) = (setup.kinds.iter().map(space).collect(), setup.shards);
        let options =
            CacheOptions { spaces, shards, resident, max_leased_bytes: Some(u64::MAX), ..Default::default() };
        let free = n_pages.iter().map(|&n_pages| Vec::from_iter(0..n_pages)).collect();
        let (cache, control) = (open(store, "f16", options), Control::new(PATIENCE));
        Self { lingering: VecDeque::new(), cache, setup, free, control }
    }

    pub fn run(mut self, traffic: &mut Traffic, requests: usize) {
        for _ in 0..requests {
            // The engine's own choices must not shift the chats, whatever hits.
            let mut random = traffic.random.fork();
            let (tenant, mut chat) = traffic.next_chat();
            let prompt_blocks = chat.len();
            chat.extend((0..traffic.random.usize(..3)).map(|_| traffic.random.u32(..)));
            traffic.hits += self.serve(SALTS[tenant], (&chat, prompt_blocks), &mut random) as u64;
            traffic.chats.push((tenant, chat));
            if self.setup.is_unruly {
                self.disturb(traffic, &mut random);
            }
            self.settle();
        }
    }

    /// Writes behind would race with what comes next.
    fn settle(&self) {
        self.cache.store().into_iter().for_each(|store| store.flush(&self.control).unwrap());
    }

    /// As many as it can get.
    fn take_pages(&mut self, space: usize, count: usize) -> Vec<u32> {
        if let missing @ 1.. = count.saturating_sub(self.free[space].len()) {
            let bytes = missing.max(self.setup.evicts) as u64 * PAGE_BYTES;
            let evicted = self.cache.evict_pages(&Evict { space: space as u32, ..Evict::bytes(bytes) }, None);
            self.free[space].extend(evicted.unwrap().pages);
        }
        let left = self.free[space].len().saturating_sub(count);
        self.free[space].split_off(left)
    }

    /// Whether all the lease's parts are the engine's now.
    fn restore(&mut self, lease: &Arc<Lease>) -> bool {
        if self.setup.blocks.is_none() {
            return (0..lease.parts()).all(|part| {
                let is_there = lease.borrow(part, &self.control).unwrap().is_some();
                self.settle();
                is_there
            });
        }
        (0..self.setup.kinds.len()).all(|space| {
            let count = lease.parts_of(space as u32).unwrap().parts.len();
            let pages = self.take_pages(space, count);
            let fetch =
                self.cache.prepare_fetch(lease.clone(), (space as u32, &pages), Marks::default(), None);
            let placed = self.cache.fetch(fetch.unwrap(), &self.control).0;
            let accepted = placed.duplicates + placed.stored;
            self.free[space].extend(placed.freed.iter().chain(&pages[accepted..]));
            accepted == count
        })
    }

    /// Whether the cache took them all.
    fn publish(&mut self, sequence: &Sequence, space: usize, blocks: Range<usize>, priority: i8) -> bool {
        if self.setup.blocks.is_some() {
            let (mut pages, marks) =
                (self.take_pages(space, blocks.len()), Marks { priority, ..Marks::default() });
            let placed =
                self.cache.publish_pages(sequence, (space as u32, blocks.start), &mut pages, marks, None);
            let placed = placed.unwrap();
            let accepted = placed.duplicates + placed.stored;
            self.free[space].extend(placed.freed.iter().chain(&pages[accepted..]));
            self.settle();
            return accepted == blocks.len();
        }
        blocks.flat_map(|block| (0..self.setup.shards).map(move |shard| (block, shard))).all(
            |(block, shard)| {
                let size = 1 + (1 + u64::from(sequence.key(block).unwrap().0[0])) * 48 * (1 + space as u64);
                let (subject, address) = (Subject::Block(block), Address { space: space as u32, shard });
                let request = Publish { subject, address, priority, contents: Contents::Reserve(size) };
                let published = self.cache.publish(sequence, request, &self.control).unwrap();
                let is_taken = !matches!(published, Published::NoRoom);
                if let Published::Reserved(room) = published {
                    room.commit(&self.control).unwrap();
                }
                self.settle();
                is_taken
            },
        )
    }

    /// Gives the blocks that hit.
    fn serve(&mut self, salt: &[u8], (chat, prompt_blocks): (&[u32], usize), random: &mut Rng) -> usize {
        let Setup { has_variants, is_unruly, kinds, shards, .. } = self.setup;
        let scope = Scope { salt, ..Scope::default() };
        let mut sequence = self.cache.sequence(&tokens(chat[..prompt_blocks].to_vec()), &scope).unwrap();
        let (step_blocks, priority) = (random.usize(1..4), i8::from(is_unruly && random.u8(..50) == 0));
        let accept = match random.u8(..3) {
            0 if has_variants => Accept::BestEffort,
            1 if has_variants => Accept::Exact { step_tokens: step_blocks * BLOCK },
            _ => Accept::Clean,
        };
        let query = Query { accept, shard: random.u32(..shards), ..Query::default() };
        let (found, lease) = self.cache.acquire(&sequence, query, &self.control).unwrap();
        let (hits, lease) = (found.n_tokens / BLOCK, Arc::new(lease));
        if is_unruly && lease.parts() > 0 && random.u8(..40) == 0 {
            lease.reject(lease.parts() - 1).unwrap();
            return hits;
        }
        if (is_unruly && random.u8(..20) == 0) || !self.restore(&lease) {
            self.linger(sequence, Some(lease), random);
            return hits;
        }
        lease.lend_to(&sequence).unwrap();
        drop(lease);
        let mut done = hits;
        while done < chat.len() {
            if done == prompt_blocks {
                sequence.trim(done * BLOCK).unwrap();
                sequence.append(&tokens(chat[done..].to_vec()), &[]).unwrap();
            }
            let end = (done + step_blocks).min(if done < prompt_blocks { prompt_blocks } else { chat.len() });
            // A checkpoint is worth taking where an earlier prompt branched off.
            let end = Some(found.paged_tokens / BLOCK)
                .filter(|branch| (done + 1..end).contains(branch))
                .unwrap_or(end);
            if has_variants {
                let step = Step::prefill(done * BLOCK..end * BLOCK);
                sequence
                    .advance(&Step { is_captured: true, is_lossy: random.u8(..12) == 0, ..step })
                    .unwrap();
            }
            let blocks = |kind: SpaceKind| if kind.is_paged() { done..end } else { end - 1..end };
            if !(0..kinds.len()).all(|space| self.publish(&sequence, space, blocks(kinds[space]), priority)) {
                break;
            }
            done = end;
            if is_unruly && random.u8(..20) == 0 {
                let mut fork = sequence.fork().unwrap();
                // A hybrid model cannot go back to every length.
                let _ = fork.trim(random.usize(..=done) * BLOCK);
                self.linger(fork, None, random);
            }
        }
        self.linger(sequence, None, random);
        hits
    }

    fn linger(&mut self, sequence: Sequence, lease: Option<Arc<Lease>>, random: &mut Rng) {
        self.lingering.push_front((sequence, lease));
        self.lingering.truncate(if self.setup.is_unruly { random.usize(..4) } else { 0 });
    }

    fn disturb(&mut self, traffic: &Traffic, random: &mut Rng) {
        let (store, (tenant, chat)) = (self.cache.store().ok(), &traffic.chats[traffic.chats.len() - 1]);
        match (random.u16(..400), store) {
            (choice @ 0..3, _) => {
                let tenant = (choice > 0).then(|| Tenant::of(SALTS[*tenant]).unwrap());
                let selector = Selector { tenant, ..Selector::default() };
                match store {
                    Some(store) => store.purge(&selector, &self.control),
                    None => self.cache.purge(&selector, &self.control),
                }
                .unwrap();
            }
            (3..15, _) => {
                let scope = Scope { salt: SALTS[*tenant], ..Scope::default() };
                let sequence = self.cache.sequence(&tokens(chat.clone()), &scope).unwrap();
                let block = (sequence.tenant(), sequence.key(random.usize(..chat.len())).unwrap());
                self.free[0].extend(self.cache.evict(block, &Evict::bytes(0), &self.control).unwrap().pages);
            }
            (15..35, Some(store)) => {
                let (name, mut bytes) = (format!("no block {}", random.u8(..8)), [0; 9000]);
                let item = Item::with_bytes(Name::new(&name).unwrap(), &mut bytes[..]);
                store.run([Batch::Put, Batch::Get][random.usize(..2)], &mut [item], &self.control).unwrap();
            }
            (35, Some(store)) => drop(store.verify(0, &self.control).unwrap()),
            _ => {}
        }
    }
}
