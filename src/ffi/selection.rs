//! Choosing a worker.

use super::{
    args::{self, Growable, Reply, Strided},
    handle,
    index::{kvloft_index, kvloft_overlap},
    routing::{self, kvloft_prompt},
    status::{boundary, kvloft_status},
};
use crate::{
    Result,
    event::Worker,
    index::{Candidate, Choice, Overlap, Selection},
};

/// A worker that could take a request, and its load as the caller sees it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_candidate {
    pub worker_id: u64,
    pub rank: u32,
    /// Requests that it is running.
    pub requests: u32,
    /// Prompt tokens that it has still to prefill.
    pub prefill_tokens: u64,
    /// Blocks that its running requests occupy.
    pub decode_blocks: u64,
}

// SAFETY: integers without padding.
unsafe impl Growable for kvloft_candidate {}

/// ---- For `kvloft_selection`
///
/// Sets a weight to zero, since 0 in the struct means the default.
pub const KVLOFT_WEIGHT_NONE: f64 = -1.0;

/// The weights of the cost function, which `docs/routing.md` gives. 0 means the default, which is 0
/// unless the field says otherwise.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_selection {
    pub struct_size: u32,
    /// Leading blocks of the prompt in a store that every worker can read.
    pub shared_blocks: u32,
    /// Decides ties and samples. One seed gives one choice, so pass a new one with each request.
    pub seed: u64,
    /// At 0 the lowest cost wins.
    pub temperature: f64,
    /// 1 by default.
    pub device_credit: f64,
    /// 0.75 by default.
    pub host_credit: f64,
    /// 0.25 by default.
    pub disk_credit: f64,
    pub shared_credit: f64,
    pub credit_decay: f64,
    /// 1 by default.
    pub prefill_weight: f64,
    pub request_weight: f64,
}

// SAFETY: numbers without padding, and zeros are the defaults.
unsafe impl Growable for kvloft_selection {}

/// The candidate that was chosen for a request.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct kvloft_choice {
    pub struct_size: u32,
    /// Its position among the candidates.
    pub candidate: u32,
    /// In blocks.
    pub cost: f64,
    /// The worker, and what it holds.
    pub overlap: kvloft_overlap,
}

// SAFETY: numbers without padding.
unsafe impl Growable for kvloft_choice {}

/// Reads the arguments that both calls have, and writes the choice. Safety: the header's pointer rules.
unsafe fn decide(
    (candidates, count, stride): (*const kvloft_candidate, usize, usize),
    selection: *const kvloft_selection,
    out_choice: *mut kvloft_choice,
    choose: impl FnOnce(&[Candidate], &Selection) -> Result<Choice>,
) -> Result<()> {
    // SAFETY: by this function's contract.
    let (reply, candidates, given) = unsafe {
        (
            Reply::new(out_choice, "out_choice")?,
            Strided::new(candidates, count, stride, "candidates")?,
            args::options(selection, "selection")?,
        )
    };
    Candidate::check_count(count)?;
    let convert = |kvloft_candidate { worker_id: id, rank, requests, prefill_tokens, decode_blocks }| {
        Candidate { worker: Worker { id, rank }, prefill_tokens, decode_blocks, requests }
    };
    let candidates =
        candidates.values().map(|candidate| candidate.map(convert)).collect::<Result<Vec<_>>>()?;
    let weight = |given: f64, default: f64| match given {
        0.0 => default,
        KVLOFT_WEIGHT_NONE => 0.0,
        _ => given,
    };
    let default = Selection::default();
    let selection = Selection {
        device_credit: weight(given.device_credit, default.device_credit),
        host_credit: weight(given.host_credit, default.host_credit),
        disk_credit: weight(given.disk_credit, default.disk_credit),
        shared_credit: weight(given.shared_credit, default.shared_credit),
        credit_decay: weight(given.credit_decay, default.credit_decay),
        prefill_weight: weight(given.prefill_weight, default.prefill_weight),
        request_weight: weight(given.request_weight, default.request_weight),
        temperature: given.temperature,
        seed: given.seed,
        shared_blocks: given.shared_blocks,
    };
    let Choice { candidate, overlap, cost } = choose(&candidates, &selection)?;
    let Overlap { worker_id, rank, blocks: [device_blocks, host_blocks, disk_blocks] } = overlap;
    let overlap = kvloft_overlap { worker_id, rank, device_blocks, host_blocks, disk_blocks };
    reply.write(kvloft_choice { struct_size: 0, candidate: candidate as u32, cost, overlap });
    Ok(())
}

/// Queries the index and picks one of the candidates, which lie `stride` bytes apart. `selection` may be
/// NULL.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_index_route(
    index: *const kvloft_index,
    prompt: *const kvloft_prompt,
    candidates: *const kvloft_candidate,
    n_candidates: usize,
    stride: usize,
    selection: *const kvloft_selection,
    out_choice: *mut kvloft_choice,
) -> kvloft_status {
    // SAFETY: the header's pointer rules.
    boundary(|| unsafe {
        decide((candidates, n_candidates, stride), selection, out_choice, |candidates, selection| {
            handle::shared(index)?.route(routing::prompt(prompt)?, candidates, selection)
        })
    })
}

/// As `kvloft_index_route`, from overlaps that the caller has already, in order of id and rank.
///
/// Threads: any. Keeps no pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvloft_select_worker(
    overlaps: *const kvloft_overlap,
    n_overlaps: usize,
    prompt_tokens: usize,
    block_tokens: u32,
    candidates: *const kvloft_candidate,
    n_candidates: usize,
    stride: usize,
    selection: *const kvloft_selection,
    out_choice: *mut kvloft_choice,
) -> kvloft_status {
    // SAFETY: the header's pointer rules. The two overlap structs have one layout.
    boundary(|| unsafe {
        decide((candidates, n_candidates, stride), selection, out_choice, |candidates, selection| {
            let overlaps = args::array(overlaps.cast::<Overlap>(), n_overlaps, "overlaps")?;
            selection.choose(candidates, overlaps, prompt_tokens, block_tokens as usize)
        })
    })
}
