//! One random request: it resumes what it can, checks every page that it gets, and computes the rest.

use std::sync::Arc;

use fastrand::Rng;
use kvloft::{
    ErrorKind,
    cache::{Accept, Lease, Marks, NO_PAGE, Query, Sequence, Step},
    key::SpaceKind,
};

use crate::{
    control,
    engine::{BLOCK_TOKENS, Engine, Page, Path},
};

pub const MOST_BLOCKS: usize = 6;

pub struct Request<'a> {
    pub engine: &'a Engine,
    pub sequence: Sequence,
    pub path: Path,
    /// How far its state has come.
    pub blocks: usize,
    /// How many of those came from the cache, and how many parts from the store.
    pub reused: (usize, usize),
    is_lossy: bool,
}

pub fn random_path(rng: &mut Rng) -> Path {
    [rng.u8(..2)].into_iter().chain((0..rng.usize(1..=MOST_BLOCKS)).map(|_| rng.u8(..2))).collect()
}

impl<'a> Request<'a> {
    /// Some fetches are cancelled. Says whether all the parts arrived.
    fn fetch(&self, lease: &Arc<Lease>, rng: &mut Rng) -> bool {
        let Engine { cache, kinds, .. } = self.engine;
        (0..kinds.len()).all(|space| {
            let count = lease.parts_of(space as u32).unwrap().parts.len();
            let Some(pages) = self.engine.allocate(space, count) else { return false };
            let fetch =
                cache.prepare_fetch(lease.clone(), (space as u32, &pages), Marks::default(), None).unwrap();
            let control = if rng.u8(..20) == 0 { cache.control(Some(Default::default())) } else { control() };
            let (placed, result) = cache.fetch(fetch, &control);
            assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::Timeout));
            self.engine.settle(space, &pages, &placed)
        })
    }

    /// Every page that it holds is of its own tokens. Gives them.
    pub fn held(&self) -> Vec<Page> {
        let of = |space: usize| {
            let numbers = self.sequence.pages(space as u32).unwrap();
            let numbers = numbers.into_iter().enumerate().filter(|&(_, number)| number != NO_PAGE);
            numbers.map(move |(block, number)| {
                let page = self.engine.read(space, number);
                assert_eq!((page.space, &page.path[..]), (space, &self.path[..block + 2]));
                page
            })
        };
        let pages: Vec<_> = (0..self.engine.kinds.len()).flat_map(of).collect();
        let is_tainted = self.sequence.status(0).unwrap().is_tainted;
        assert!(is_tainted || pages.iter().all(|page| !page.is_lossy), "a clean sequence holds {pages:?}");
        pages
    }

    fn resume(&mut self, accept: Accept, rng: &mut Rng) {
        let query = Query { accept, ..Query::default() };
        let (found, lease) = match self.engine.cache.acquire(&self.sequence, query, &control()) {
            Ok((found, lease)) => (found, Arc::new(lease)),
            Err(error) => return assert_eq!(error.kind(), ErrorKind::Busy),
        };
        if lease.parts() > 0 && !self.fetch(&lease, rng) {
            return;
        }
        lease.lend_to(&self.sequence).unwrap();
        self.blocks = found.n_tokens / BLOCK_TOKENS;
        self.reused = (self.blocks, lease.parts());
        let held = self.held();
        for space in 0..self.engine.kinds.len() {
            let has =
                |block: usize| held.iter().any(|page| (page.space, page.path.len()) == (space, block + 2));
            assert!(self.engine.needed(space, self.blocks).all(has), "space {space} cannot resume {found:?}");
        }
        self.is_lossy = held.iter().any(|page| page.is_lossy);
        assert!(accept == Accept::BestEffort || !self.is_lossy);
        if let Accept::Exact { step_tokens } = accept {
            let step = step_tokens / BLOCK_TOKENS;
            assert!(
                held.iter().all(|page| page.steps == vec![step as u8; (page.path.len() - 1).div_ceil(step)]),
                "steps of {step} blocks in {:?} got {held:?}",
                self.engine.kinds
            );
        }
    }

    /// With `has_variants` it reports its steps, and may be lossy or accept lossy state.
    pub fn serve(engine: &'a Engine, has_variants: bool, rng: &mut Rng) -> Self {
        let (path, step) = (random_path(rng), rng.usize(1..4));
        let (sequence, length) = (engine.sequence(&path), path.len() - 1);
        let mut request = Self { engine, sequence, path, blocks: 0, reused: (0, 0), is_lossy: false };
        let accepts = [Accept::Clean, Accept::BestEffort, Accept::Exact { step_tokens: step * BLOCK_TOKENS }];
        let accept = if has_variants { accepts[rng.usize(..3)] } else { Accept::Clean };
        if rng.u8(..8) > 0 {
            request.resume(accept, rng);
        }
        let is_exact = request.blocks == 0 || matches!(accept, Accept::Exact { .. });
        let mut steps = if is_exact { vec![step as u8; request.blocks / step] } else { vec![0] };
        while request.blocks < length {
            let (blocks, is_lossy) =
                (request.blocks..length.min(request.blocks + step), has_variants && rng.u8(..10) == 0);
            if has_variants {
                let tokens = blocks.start * BLOCK_TOKENS..blocks.end * BLOCK_TOKENS;
                request.sequence.advance(&Step { is_lossy, ..Step::prefill(tokens) }).unwrap();
            }
            request.is_lossy |= is_lossy;
            request.blocks = blocks.end;
            steps.push(blocks.len() as u8);
            let captures = blocks.end == length || rng.bool();
            let is_taken = |(space, kind): (usize, &SpaceKind)| {
                let model = Page {
                    space,
                    path: request.path.clone(),
                    is_lossy: request.is_lossy,
                    steps: steps.clone(),
                };
                let own = if kind.is_paged() { blocks.clone() } else { blocks.end - 1..blocks.end };
                (!kind.is_paged() && !captures) || engine.publish(&request.sequence, &model, own)
            };
            if !engine.kinds.iter().enumerate().all(is_taken) {
                break;
            }
            request.held();
        }
        request
    }
}
