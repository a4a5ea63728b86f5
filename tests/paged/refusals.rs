//! What a pool refuses: bad planes when it is made, and conflicting holds afterwards.

use std::sync::Arc;

use fastrand::Rng;
use kvloft::{
    ErrorKind,
    memory::{Axis, Location, Plane, Pool, Region},
};

fn addresses(start: u64, size: u64) -> Arc<Region> {
    Region::remote(Location::Host { address: start }, size).unwrap()
}

fn mark_bytes(plane: &Plane, start: u64, n_pages: u32, uses: &mut [u32]) {
    let axes = plane.axes.iter().copied().chain([Axis { count: n_pages.into(), stride: plane.page_stride }]);
    let runs = axes.fold(vec![start + plane.offset], |runs, axis| {
        runs.iter().flat_map(|run| (0..axis.count).map(move |index| run + index * axis.stride)).collect()
    });
    runs.iter().flat_map(|&run| run..run + plane.run_bytes).for_each(|byte| uses[byte as usize] += 1);
}

#[test]
fn overlap_is_refused_exactly_when_some_byte_is_used_twice() {
    let mut rng = Rng::with_seed(4);
    // The two regions are the same memory, registered twice.
    let regions = [1, 9].map(|start| (start, addresses(start, 1000)));
    let mut verdicts = [0; 2];
    for _ in 0..30_000 {
        let (n_pages, mut uses, mut planes) = (rng.u32(1..4), [0; 1024], Vec::new());
        for _ in 0..rng.usize(1..4) {
            let (start, region) = &regions[rng.usize(..2)];
            let axes =
                (0..rng.usize(..3)).map(|_| Axis { count: rng.u64(1..4), stride: rng.u64(..60) }).collect();
            let plane = Plane { axes, ..Plane::new(region, rng.u64(..80), rng.u64(..60), rng.u64(1..5), 0) };
            mark_bytes(&plane, *start, n_pages, &mut uses);
            planes.push(plane);
        }
        let overlaps = uses.iter().any(|&count| count > 1);
        let refusal =
            Pool::new(planes.clone(), n_pages).err().map(|error| error.to_string().contains("overlap"));
        assert_eq!(refusal, overlaps.then_some(true), "{planes:?} with {n_pages} pages");
        verdicts[usize::from(overlaps)] += 1;
    }
    assert!(verdicts.iter().all(|&count| count > 5000), "{verdicts:?}");
}

#[test]
fn the_most_planes_can_all_interleave_over_a_million_pages() {
    let (region, count) = (addresses(4096, 1 << 50), Plane::MAX_PER_POOL as u64);
    // [page][head][token][layer][dimension]
    let axes = vec![Axis { count: 16, stride: count * 256 }, Axis { count: 8, stride: 16 * count * 256 }];
    let plane = |index: u64| Plane {
        axes: axes.clone(),
        ..Plane::new(&region, index * 256, 128 * count * 256, 256, index as u32)
    };
    let mut planes: Vec<_> = (0..count).map(plane).collect();
    assert_eq!(Pool::new(planes.clone(), 1 << 20).unwrap().page_bytes(), 128 * count * 256);
    planes[2047].offset += 1;
    assert_eq!(Pool::new(planes, 1 << 20).err().unwrap().to_string(), "planes 0 and 2047 overlap");
}

#[test]
fn an_allocated_region_serves_one_pool() {
    let plane = Plane::new(&Region::allocate(64).unwrap(), 0, 8, 8, 0);
    let _first = Pool::new(vec![plane.clone()], 8).unwrap();
    assert!(Pool::new(vec![plane], 8).err().unwrap().to_string().contains("only one pool"));
}

#[test]
fn holds_follow_a_model_of_readers_and_writers() {
    let mut rng = Rng::with_seed(5);
    let pool = Pool::new(vec![Plane::new(&addresses(4096, 4096), 0, 8, 8, 0)], 12).unwrap();
    let mut holds: Vec<(Vec<u32>, bool, Box<dyn Send>)> = Vec::new();
    for _ in 0..20_000 {
        if !holds.is_empty() && rng.u8(..3) == 0 {
            holds.swap_remove(rng.usize(..holds.len()));
        }
        let (count, writes) = (rng.usize(1..4), rng.bool());
        let pages = rng.choose_multiple(0..12, count);
        let is_busy = holds.iter().any(|(held, is_written, _)| {
            (writes || *is_written) && held.iter().any(|page| pages.contains(page))
        });
        let hold = match writes {
            true => pool.write(&pages).map(|hold| Box::new(hold) as Box<dyn Send>),
            false => pool.read(&pages).map(|hold| Box::new(hold) as Box<dyn Send>),
        };
        assert_eq!(hold.as_ref().err().map(|error| error.kind()), is_busy.then_some(ErrorKind::Busy));
        holds.extend(hold.ok().filter(|_| holds.len() < 5).map(|hold| (pages, writes, hold)));
    }
}
