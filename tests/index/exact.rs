//! Random inserts, holes, clears, reused ids and reloads, each checked against the model.

use std::sync::Arc;

use fastrand::Rng;
use kvloft::{
    ErrorKind,
    event::{Fault, Tier, Worker},
    index::{
        Index, Options,
        filter::{self, Filter},
    },
    key::routing::{Prompt, chain_after},
};

use crate::{WORKER, model::Model, overlaps, store};

#[derive(Clone, Copy)]
enum Ids {
    /// As real engines make them: a digest of the prefix, with a seed for each worker.
    Digests,
    /// One of a few digests, so that a block has several ids at once.
    Twins,
    /// Page numbers from 0, which are soon used again.
    Pages(u64),
}

struct Trial {
    random: Rng,
    options: Options,
    index: Index,
    model: Model,
    ids: Ids,
    longest: usize,
    /// Each prompt that was stored, with the worker's ids for it.
    history: Vec<(Worker, Vec<u64>, Vec<u64>)>,
}

impl Trial {
    fn new(seed: u64, longest: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let filter = Some(Arc::new(Filter::new(filter::Options::new(longest * 300)).unwrap()));
        let options = Options { count_copies: random.bool(), filter, ..Options::new(16) };
        let mut model = Model::default();
        model.count_copies = options.count_copies;
        let ids = [Ids::Digests, Ids::Twins, Ids::Pages(3 * longest as u64)][seed as usize % 3];
        Self {
            random,
            index: Index::new(options.clone()).unwrap(),
            options,
            model,
            ids,
            longest,
            history: Vec::new(),
        }
    }

    fn worker(&mut self) -> Worker {
        Worker { id: self.random.choice([0, 9, u64::MAX]).unwrap(), rank: self.random.u32(..2) }
    }

    fn tier(&mut self) -> Tier {
        Tier::ALL[self.random.usize(..6).saturating_sub(3)]
    }

    /// A prefix of an earlier prompt, and then hashes from so few that prompts meet again.
    fn prompt(&mut self) -> Vec<u64> {
        let mut hashes = self.random.choice(&self.history).map_or(Vec::new(), |earlier| earlier.1.clone());
        hashes.truncate(self.random.usize(..=self.longest));
        let len = self.random.usize(hashes.len().max(1)..=self.longest);
        hashes.resize_with(len, || self.random.u64(..3));
        hashes
    }

    fn stretch(&mut self, len: usize) -> std::ops::Range<usize> {
        let start = if self.random.bool() { 0 } else { self.random.usize(..len) };
        start..if self.random.bool() { len } else { self.random.usize(start..=len) }
    }

    fn insert(&mut self) {
        let (worker, hashes) = (self.worker(), self.prompt());
        let (twin, page) = (self.random.u64(..3), self.random.u64(..1 << 32));
        let id = |(chain, position): (u64, u64)| match self.ids {
            Ids::Digests => chain ^ worker.id,
            Ids::Twins => chain ^ twin,
            Ids::Pages(pages) => (page + position) % if twin == 0 { pages / 6 } else { pages },
        };
        let ids = chain_after(None, &hashes).zip(0..).map(id).collect();
        self.history.push((worker, hashes, ids));
        self.store_again(self.history.len() - 1);
    }

    fn store_again(&mut self, earlier: usize) {
        let (worker, hashes, ids) = self.history[earlier].clone();
        let (tier, blocks) = (self.tier(), self.stretch(ids.len()));
        let (parent, ids, hashes) =
            (ids[..blocks.start].last().copied(), &ids[blocks.clone()], &hashes[blocks]);
        let result = self.index.insert(worker, tier, parent, ids, Prompt::Hashes(hashes));
        assert_eq!(result.is_ok(), self.model.insert(worker, tier, parent, ids, hashes), "{result:?}");
    }

    fn remove(&mut self, earlier: usize) {
        let (worker, _, ids) = self.history[earlier].clone();
        let (tier, mut ids) = (self.tier(), ids[self.stretch(ids.len())].to_vec());
        match self.random.usize(..5) {
            0 => ids.reverse(),
            1 => self.random.shuffle(&mut ids),
            2 => ids.truncate(1),
            3 => ids.retain(|_| self.random.usize(..4) > 0),
            _ => {}
        }
        self.index.remove(worker, tier, &ids).unwrap();
        self.model.remove(worker, tier, &ids);
    }

    fn step(&mut self) {
        let earlier = self.history.len().saturating_sub(self.random.usize(1..20));
        let (worker, tier) = (self.worker(), self.tier());
        match self.random.usize(..if self.history.is_empty() { 1 } else { 100 }) {
            0..30 => self.insert(),
            30..55 => self.store_again(earlier),
            55..94 => self.remove(earlier),
            94..97 => {
                self.index.clear(worker, &[tier]).unwrap();
                self.model.clear(worker, &[tier]);
            }
            97 => {
                self.index.remove_worker(worker.id, Some(worker.rank)).unwrap();
                self.model.clear(worker, &Tier::ALL);
            }
            _ => self.index = Index::load(self.options.clone(), &self.index.dump().unwrap()).unwrap(),
        }
        let prompts = [self.history[earlier].1.clone(), self.prompt()];
        for hashes in &prompts {
            assert_eq!(overlaps(&self.index, Prompt::Hashes(hashes)), self.model.query(hashes));
        }
        assert_eq!(self.index.stats(None).unwrap().blocks, self.model.blocks());
    }

    fn run(mut self, steps: usize) {
        (0..steps).for_each(|_| self.step());
        let filter = self.options.filter.take().unwrap();
        let held = self.model.device_chains();
        assert_eq!(crate::filter::fingerprints(&filter), held.len());
        filter.insert(&Vec::from_iter(held.iter().copied())).unwrap();
        assert_eq!(crate::filter::fingerprints(&filter), held.len(), "the filter lacked some blocks");

        [0, 9, u64::MAX].into_iter().for_each(|id| self.index.remove_worker(id, None).unwrap());
        let empty = Index::new(self.options).unwrap();
        assert_eq!(self.index.dump().unwrap(), empty.dump().unwrap(), "runs were left behind");
    }
}

#[test]
fn short_prompts_match_the_model() {
    (0..90).for_each(|seed| Trial::new(seed, 12).run(400));
}

#[test]
fn prompts_of_several_bitmap_words_match_the_model() {
    (0..12).for_each(|seed| Trial::new(seed, 200).run(200));
}

#[test]
fn prompts_longer_than_a_run_match_the_model() {
    (0..3).for_each(|seed| Trial::new(seed, 10_000).run(40));
}

#[test]
fn thousands_of_sparse_workers_are_listed_in_order() {
    let (index, mut model, mut random) =
        (Index::new(Options::new(16)).unwrap(), Model::default(), Rng::with_seed(1));
    let prompt = |random: &mut Rng| (0..random.usize(1..8)).map(|_| random.u64(..2)).collect::<Vec<_>>();
    for _ in 0..3000 {
        let (worker, hashes) = (Worker { id: random.u64(..), rank: random.u32(..) }, prompt(&mut random));
        let ids: Vec<u64> = (0..hashes.len() as u64).collect();
        store(&index, worker, &ids, &hashes);
        model.insert(worker, Tier::Device, None, &ids, &hashes);
    }
    for hashes in (0..20).map(|_| prompt(&mut random)) {
        let rows = overlaps(&index, Prompt::Hashes(&hashes));
        assert!(rows.len() > 1024 && rows == model.query(&hashes));
    }
}

#[test]
fn limits_are_refused_by_name_and_lose_nothing() {
    let index = Index::new(Options::new(16)).unwrap();
    (0..1024).for_each(|id| store(&index, WORKER, &[id], &[7]));
    let refusal =
        |ids: &[u64]| index.insert(WORKER, Tier::Device, None, ids, Prompt::Hashes(ids)).unwrap_err();
    let twin = index.insert(WORKER, Tier::Device, None, &[5000], Prompt::Hashes(&[7])).unwrap_err();
    assert_eq!(
        (twin.kind(), twin.to_string().as_str()),
        (ErrorKind::Limit, "one block has 1024 ids already")
    );
    assert!(refusal(&vec![0; (1 << 20) + 1]).to_string().contains("the limit is 1048576"));
    let stats = index.stats(None).unwrap();
    assert_eq!((stats.blocks[0], stats.counters.rejected[Fault::Limit as usize]), (1024, 2));
    assert_eq!(Index::new(Options::new(0)).err().unwrap().kind(), ErrorKind::Invalid);
}

#[test]
fn a_damaged_dump_is_refused() {
    let mut trial = Trial::new(1, 6);
    (0..25).for_each(|_| trial.step());
    let (dump, options) = (trial.index.dump().unwrap(), Options { filter: None, ..trial.options });
    let kind = |bytes: &[u8]| Index::load(options.clone(), bytes).err().map(|error| error.kind());
    for at in 0..dump.len() {
        assert_eq!(kind(&dump[..at]), Some(ErrorKind::Damaged));
        let mut changed = dump.clone();
        changed[at] ^= 1 << (at % 8);
        assert!(kind(&changed).is_some());
        // With a checksum to match, it may load, but then it must be a working index.
        let body = changed.len() - 8;
        let checksum = xxhash_rust::xxh3::xxh3_64(&changed[..body]);
        changed[body..].copy_from_slice(&checksum.to_le_bytes());
        if let Ok(index) = Index::load(options.clone(), &changed) {
            assert_eq!(kind(&index.dump().unwrap()), None);
        }
    }
}
