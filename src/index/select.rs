//! Picks a worker from what each holds and how busy it is, by the cost function of Dynamo's router.

use super::{MAX_WORKERS, Overlap, random::SplitMix};
use crate::{Result, error::ensure, event::Worker};

/// A worker that could take the request, and its load as the caller sees it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Candidate {
    pub worker: Worker,
    /// Prompt tokens that it has still to prefill.
    pub prefill_tokens: u64,
    /// Blocks that its running requests occupy.
    pub decode_blocks: u64,
    pub requests: u32,
}

impl Candidate {
    pub(crate) fn check_count(count: usize) -> Result<()> {
        ensure!(count > 0, Invalid, "there is no candidate to choose from");
        ensure!(count <= MAX_WORKERS, Limit, "there are {count} candidates; the limit is {MAX_WORKERS}");
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Selection {
    pub device_credit: f64,
    pub host_credit: f64,
    pub disk_credit: f64,
    pub shared_credit: f64,
    /// Lowers the device credit of a worker that has more to prefill than the least loaded.
    pub credit_decay: f64,
    pub prefill_weight: f64,
    pub request_weight: f64,
    /// At 0 the lowest cost wins.
    pub temperature: f64,
    /// Decides ties and samples. One seed gives one choice.
    pub seed: u64,
    /// Leading blocks of the prompt in a store that every worker can read.
    pub shared_blocks: u32,
}

impl Default for Selection {
    fn default() -> Self {
        Self {
            device_credit: 1.0,
            host_credit: 0.75,
            disk_credit: 0.25,
            shared_credit: 0.0,
            credit_decay: 0.0,
            prefill_weight: 1.0,
            request_weight: 0.0,
            temperature: 0.0,
            seed: 0,
            shared_blocks: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// Its position among the candidates.
    pub candidate: usize,
    pub overlap: Overlap,
    /// In blocks.
    pub cost: f64,
}

/// Far above any useful weight, and low enough that no cost overflows.
const MAX_WEIGHT: f64 = 1e12;

impl Selection {
    fn check(&self) -> Result<()> {
        for (name, weight) in [
            ("device_credit", self.device_credit),
            ("host_credit", self.host_credit),
            ("disk_credit", self.disk_credit),
            ("shared_credit", self.shared_credit),
            ("credit_decay", self.credit_decay),
            ("prefill_weight", self.prefill_weight),
            ("request_weight", self.request_weight),
            ("temperature", self.temperature),
        ] {
            ensure!(
                (0.0..=MAX_WEIGHT).contains(&weight),
                Invalid,
                "{name} is {weight}, outside 0 to {MAX_WEIGHT:e}"
            );
        }
        Ok(())
    }

    /// `overlaps` is a query's answer, in its order.
    pub fn choose(
        &self,
        candidates: &[Candidate],
        overlaps: &[Overlap],
        prompt_tokens: usize,
        block_tokens: usize,
    ) -> Result<Choice> {
        self.check()?;
        crate::key::routing::check_block_tokens(block_tokens)?;
        Candidate::check_count(candidates.len())?;
        ensure!(overlaps.is_sorted_by_key(Overlap::worker), Invalid, "the overlaps are not in worker order");
        let in_blocks = |tokens: f64| tokens / block_tokens as f64;
        let request_blocks = prompt_tokens.div_ceil(block_tokens).max(1) as f64;
        let least_prefill = candidates.iter().map(|candidate| candidate.prefill_tokens).min().unwrap_or(0);
        let price = |(position, candidate): (usize, &Candidate)| {
            let found = overlaps.binary_search_by_key(&candidate.worker, Overlap::worker);
            let overlap = found.map_or(Overlap::new(candidate.worker, [0; 3]), |at| overlaps[at]);
            let excess = in_blocks((candidate.prefill_tokens - least_prefill) as f64) / request_blocks;
            let prefill = in_blocks(candidate.prefill_tokens as f64 + prompt_tokens as f64);
            let cost = self.prefill_weight * (prefill - self.credit(overlap.blocks, excess)).max(0.0)
                + candidate.decode_blocks as f64
                + self.request_weight * f64::from(candidate.requests);
            Choice { candidate: position, overlap, cost }
        };
        Ok(self.sample(&candidates.iter().enumerate().map(price).collect::<Vec<_>>()))
    }

    fn credit(&self, [device, host, disk]: [u32; 3], excess_prefill: f64) -> f64 {
        let beyond = |far: u32, near: u32| f64::from(far.saturating_sub(near));
        self.device_credit * f64::from(device) / (1.0 + self.credit_decay * excess_prefill)
            + self.host_credit * beyond(host, device)
            + self.disk_credit * beyond(disk, host)
            + self.shared_credit * beyond(self.shared_blocks, device)
    }

    /// A softmax of the costs, scaled by their range. With no temperature or no range, any of the cheapest.
    fn sample(&self, choices: &[Choice]) -> Choice {
        let costs = || choices.iter().map(|choice| choice.cost);
        let lowest = costs().fold(f64::INFINITY, f64::min);
        let scale = (costs().fold(lowest, f64::max) - lowest) * self.temperature;
        let weight = |cost: f64| if cost == lowest { 1.0 } else { ((lowest - cost) / scale).exp() };
        let mut left = SplitMix(self.seed).fraction() * costs().map(weight).sum::<f64>();
        let mut chosen = choices[0];
        for &choice in choices {
            let weight = weight(choice.cost);
            if weight > 0.0 && left >= 0.0 {
                chosen = choice;
            }
            left -= weight;
        }
        chosen
    }
}
