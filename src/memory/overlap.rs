//! Proves that no byte belongs to a pool twice, without listing its runs.
//!
//! Two runs meet when a sum of strides, each times a bounded integer, lands in a window. The search
//! takes the largest stride first, which in a nested layout leaves one or two choices at each step.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::Plane;
use crate::{Result, error::ensure};

/// About a second. Nested layouts of the most planes that a pool may have take a fraction of it.
const MAX_STEPS: u64 = 1 << 25;

/// `stride` times any integer from `least` to `most`.
#[derive(Clone, Copy)]
struct Term {
    stride: i128,
    least: i128,
    most: i128,
}

type Terms = SmallVec<[Term; 2 * (Plane::MAX_AXES + 1)]>;

/// A plane's axes, with every index from 0 up.
fn terms(plane: &Plane, n_pages: u32) -> Terms {
    let axes = plane.lattice(n_pages).filter(|axis| axis.count > 1);
    axes.map(|axis| Term { stride: axis.stride.into(), least: 0, most: (axis.count - 1).into() }).collect()
}

struct Search {
    steps: u64,
}

impl Search {
    /// Whether the terms can sum to something from `low` to `high`. No stride is 0.
    fn can_reach(&mut self, mut terms: Terms, low: i128, high: i128) -> Result<bool> {
        terms.sort_unstable_by_key(|term| Reverse(term.stride));
        terms.dedup_by(|next, kept| {
            let is_same = next.stride == kept.stride;
            if is_same {
                (kept.least, kept.most) = (kept.least + next.least, kept.most + next.most);
            }
            is_same
        });
        self.descend(&terms, low, high)
    }

    fn descend(&mut self, terms: &[Term], low: i128, high: i128) -> Result<bool> {
        self.steps += 1;
        ensure!(self.steps <= MAX_STEPS, Limit, "the planes' strides are too irregular to check for overlap");
        let Some((term, rest)) = terms.split_first() else { return Ok(low <= 0 && 0 <= high) };
        let least_rest: i128 = rest.iter().map(|term| term.least * term.stride).sum();
        let most_rest: i128 = rest.iter().map(|term| term.most * term.stride).sum();
        let first = term.least.max(-(most_rest - low).div_euclid(term.stride));
        let last = term.most.min((high - least_rest).div_euclid(term.stride));
        for times in first..=last {
            if self.descend(rest, low - times * term.stride, high - times * term.stride)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Two runs of one plane differ first along some axis, and in any way along the later ones.
    fn meets_itself(&mut self, own: &[Term], run_bytes: i128) -> Result<bool> {
        if own.iter().any(|term| term.stride == 0) {
            return Ok(true);
        }
        for (index, &term) in own.iter().enumerate() {
            let later = own[index + 1..].iter().map(|&term| Term { least: -term.most, ..term });
            let differences = later.chain([Term { least: 1, ..term }]).collect();
            if self.can_reach(differences, 1 - run_bytes, run_bytes - 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Each plane has passed its own check.
pub(super) fn check(planes: &[Plane], n_pages: u32) -> Result<()> {
    let mut search = Search { steps: 0 };
    let lattices: Vec<_> = planes.iter().map(|plane| terms(plane, n_pages)).collect();
    for (index, plane) in planes.iter().enumerate() {
        let meets = search.meets_itself(&lattices[index], plane.run_bytes.into())?;
        ensure!(
            !meets,
            Invalid,
            "plane {index} overlaps itself: a stride is shorter than what it steps over"
        );
    }
    let mut order: Vec<_> = (0..planes.len()).collect();
    order.sort_by_key(|&index| (planes[index].region.address_space(), planes[index].address()));
    for (rank, &one) in order.iter().enumerate() {
        let plane = &planes[one];
        let end = plane.address() + plane.reach(n_pages).unwrap_or_default();
        let is_near = |other: &&usize| {
            let other = &planes[**other];
            other.region.address_space() == plane.region.address_space() && other.address() < end
        };
        for &other in order[rank + 1..].iter().take_while(is_near) {
            let backwards = lattices[other].iter().map(|&term| Term { least: -term.most, most: 0, ..term });
            let both = lattices[one].iter().copied().chain(backwards).collect();
            let gap = i128::from(planes[other].address() - plane.address());
            let (low, high) =
                (gap - i128::from(plane.run_bytes - 1), gap + i128::from(planes[other].run_bytes - 1));
            let (first, second) = (one.min(other), one.max(other));
            ensure!(!search.can_reach(both, low, high)?, Invalid, "planes {first} and {second} overlap");
        }
    }
    Ok(())
}
