//! The lossy encodings of a page. Any range of either form can be made from the other, so threads share a
//! page by stripes as they do for a copy.

mod group;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::{cell::RefCell, fmt, ops::Range};

use group::{Bf16, ELEMENTS, F16, F32, Float, coded_bytes};
use xxhash_rust::xxh3::Xxh3Default;

use super::{Element, Plane, Segments};
use crate::{Result, error::error};

/// So many groups stay in the core's own cache, and their coded bytes are whole steps of the checksum.
const STEP_GROUPS: u64 = 256;
const STEP_BYTES: usize = STEP_GROUPS as usize * ELEMENTS * F32::BYTES;

/// How an export holds its state. The numbers are part of the envelope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Lossless = 0,
    Q8 = 1,
    Q4 = 2,
}

impl Encoding {
    pub fn from_number(number: u32) -> Option<Self> {
        [Self::Lossless, Self::Q8, Self::Q4].into_iter().find(|&encoding| encoding as u32 == number)
    }

    pub fn is_lossy(self) -> bool {
        self != Self::Lossless
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(["lossless", "Q8", "Q4"][*self as usize])
    }
}

/// Indexes a pair of anything that both forms of a page have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Plain = 0,
    Coded = 1,
}

/// Turns whole groups into the other form. Safety: the processor can run it.
type Kernel = unsafe fn(&[u8], &mut [u8]);

/// By the form that they make.
fn kernels<F: Float, const CODE_BITS: usize>() -> [Kernel; 2] {
    #[cfg(target_arch = "x86_64")]
    if x86::is_supported() {
        return [x86::decode::<F, CODE_BITS>, x86::encode::<F, CODE_BITS>];
    }
    [group::decode::<F, CODE_BITS>, group::encode::<F, CODE_BITS>]
}

/// Planes of one type that follow one another, where only the last may end within a group.
struct Stretch {
    element: Element,
    ranges: [Range<u64>; 2],
    group_bytes: [u64; 2],
    kernels: [Kernel; 2],
}

/// One lossy encoding of one pool's pages.
pub struct Codec(Vec<Stretch>);

impl Codec {
    /// `None` for no loss.
    pub fn new(planes: &[Plane], encoding: Encoding) -> Result<Option<Self>> {
        match encoding {
            Encoding::Lossless => Ok(None),
            Encoding::Q8 => Self::with_bits::<8>(planes).map(Some),
            Encoding::Q4 => Self::with_bits::<4>(planes).map(Some),
        }
    }

    fn with_bits<const CODE_BITS: usize>(planes: &[Plane]) -> Result<Self> {
        let mut codec = Self(Vec::new());
        for (index, plane @ &Plane { element, .. }) in planes.iter().enumerate() {
            let kernels = match element {
                Element::F16 => kernels::<F16, CODE_BITS>(),
                Element::Bf16 => kernels::<Bf16, CODE_BITS>(),
                Element::F32 => kernels::<F32, CODE_BITS>(),
                Element::Bytes => {
                    return Err(error!(
                        Unsupported,
                        "plane {index} is untyped, so it cannot be Q{CODE_BITS}"
                    ));
                }
            };
            let size = element.size() as usize;
            let group_bytes = [ELEMENTS * size, coded_bytes(size, CODE_BITS)].map(|bytes| bytes as u64);
            let bytes = plane.axes.iter().fold(plane.run_bytes, |bytes, axis| bytes * axis.count);
            let (plain, coded) = (codec.page_bytes(Form::Plain), codec.page_bytes(Form::Coded));
            let mut ranges =
                [plain..plain + bytes, coded..coded + bytes.div_ceil(group_bytes[0]) * group_bytes[1]];
            let continues = |last: &mut Stretch| {
                last.element == element && (plain - last.ranges[0].start).is_multiple_of(group_bytes[0])
            };
            if let Some(Stretch { ranges: [plain, coded], .. }) = codec.0.pop_if(continues) {
                (ranges[0].start, ranges[1].start) = (plain.start, coded.start);
            }
            codec.0.push(Stretch { element, ranges, group_bytes, kernels });
        }
        Ok(codec)
    }

    pub fn page_bytes(&self, form: Form) -> u64 {
        self.0.last().map_or(0, |last| last.ranges[form as usize].end)
    }

    /// Equal for pools whose pages have the same types in the same groups.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = Xxh3Default::new();
        for Stretch { element, ranges: [plain, _], .. } in &self.0 {
            [*element as u64, plain.end].iter().for_each(|word| hash.update(&word.to_le_bytes()));
        }
        hash.digest()
    }

    /// Makes a range of a page in `form`, out of the page in the other form. `take` gets it in order, a step
    /// at a time, with where each step starts.
    pub(super) fn convert(
        &self,
        from: &Segments<'_>,
        form: Form,
        range: Range<u64>,
        mut take: impl FnMut(u64, &[u8]),
    ) {
        thread_local!(static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; 2 * STEP_BYTES + 64]));
        let (output, input) = (form as usize, 1 - form as usize);
        SCRATCH.with_borrow_mut(|scratch| {
            let aligned = scratch.as_ptr().align_offset(64);
            let (packed, made) = scratch[aligned..].split_at_mut(STEP_BYTES);
            let mut at = range.start;
            while at < range.end {
                let Stretch { ranges, group_bytes, kernels, .. } =
                    &self.0[self.0.partition_point(|stretch| stretch.ranges[output].end <= at)];
                let (origin, end) = (ranges[output].start, ranges[output].end.min(range.end));
                let first = (at - origin) / group_bytes[output];
                // Steps keep to a grid, so that few of them span two runs and have to be packed.
                let count = ((end - origin).div_ceil(group_bytes[output]) - first)
                    .min(STEP_GROUPS - first % STEP_GROUPS);
                let (start, size) =
                    (ranges[input].start + first * group_bytes[input], count * group_bytes[input]);
                let groups =
                    padded(from, start..ranges[input].end.min(start + size), &mut packed[..size as usize]);
                // SAFETY: `kernels` checked the processor.
                unsafe { kernels[output](groups, made) };
                let origin = origin + first * group_bytes[output];
                let end = end.min(origin + count * group_bytes[output]);
                take(at, &made[(at - origin) as usize..(end - origin) as usize]);
                at = end;
            }
        });
    }
}

/// A range in one piece, with zeros after it up to the size of `packed`. In place, where it can be.
fn padded<'a>(from: &'a Segments<'_>, range: Range<u64>, packed: &'a mut [u8]) -> &'a [u8] {
    if let Some((_, piece)) = from.pieces(range.clone()).next().filter(|(_, it)| it.len() == packed.len()) {
        // SAFETY: the list is on loan.
        return unsafe { &*piece };
    }
    packed[(range.end - range.start) as usize..].fill(0);
    // SAFETY: the line above shows that `packed` has room.
    unsafe { from.gather(range, packed.as_mut_ptr()) };
    packed
}
