//! What a full store keeps.

use super::*;

const BLOCK: &[u8] = &[7; 64 << 10];

fn in_memory(options: &str) -> (Tested, TempDir) {
    let [directory, _] = directories();
    (Tested::open(directory.path(), options), directory)
}

fn link(chain: &str, index: usize) -> (String, Kin) {
    let parent = index.checked_sub(1).map(|parent| format!("{chain}/{parent}"));
    (format!("{chain}/{index}"), Kin { parent, ..Kin::default() })
}

/// How many of a chain's links are there. They must be its first.
fn head_of(tested: &Tested, chain: &str, len: usize) -> usize {
    let there: Vec<_> = (0..len).map(|index| tested.has(&link(chain, index).0)).collect();
    assert!(there.is_sorted_by(|a, b| a >= b), "{chain} has a gap: {there:?}");
    there.iter().filter(|&&is_there| is_there).count()
}

#[test]
fn tails_go_before_heads_whichever_handle_wrote_them() {
    let (first, directory) = in_memory("size=4M");
    let handles = [first, Tested::open(directory.path(), "")];
    for chain in 0..12 {
        for index in 0..20 {
            let (name, kin) = link(&chain.to_string(), index);
            assert_eq!(handles[index % 2].put_with(&name, BLOCK, &kin), Outcome::Done);
            let heads: Vec<_> =
                (0..=chain).map(|other| head_of(&handles[0], &other.to_string(), 20)).collect();
            assert!(heads[..chain].is_sorted() && heads[chain] == index + 1, "{heads:?}");
        }
    }
}

#[test]
fn a_chain_longer_than_the_store_keeps_its_head() {
    let (tested, _directory) = in_memory("size=4M");
    let links = (0..200).map(|index| link("long", index));
    let stored = links.filter(|(name, kin)| tested.put_with(name, BLOCK, kin) == Outcome::Done).count();
    assert_eq!(stored as u64, tested.store.capacity().unwrap() / BLOCK.len() as u64);
    assert_eq!(head_of(&tested, "long", 200), stored);
}

#[test]
fn groups_go_whole_and_priority_and_use_protect() {
    let (tested, _directory) = in_memory("size=4M");
    tested.put_with("urgent", BLOCK, &Kin { priority: 1, ..Kin::default() });
    tested.put("popular", BLOCK);
    for index in 0..300 {
        let kin = Kin { group: Some((index / 3).to_string()), ..Kin::default() };
        assert_eq!(tested.put_with(&index.to_string(), BLOCK, &kin), Outcome::Done);
        assert_eq!(tested.get("popular", BLOCK), Outcome::Done);
        for group in 0..index / 3 {
            let there = (0..3).filter(|member| tested.has(&(group * 3 + member).to_string())).count();
            assert!(there == 0 || there == 3, "group {group} has {there} members");
        }
    }
    assert!(tested.has("urgent") && !tested.has("0"));
}

#[test]
fn a_full_store_keeps_most_of_its_budget_in_objects() {
    let bytes = vec![1; 3 << 20];
    for sizes in [64 << 10..=64 << 10, 65_537..=65_537, 64 << 10..=200 << 10, 64 << 10..=3 << 20] {
        let (tested, _directory) = in_memory("size=64M");
        let (mut rng, mut written) = (fastrand::Rng::with_seed(1), 0);
        for index in 0.. {
            let size = rng.usize(sizes.clone());
            assert_eq!(tested.put(&index.to_string(), &bytes[..size]), Outcome::Done);
            // Reads shuffle the order of eviction, which fragments the arena.
            let old = rng.u32(index.max(500) - 500..=index).to_string();
            tested
                .store
                .borrow(&mut Item::new(Name::new(&old).unwrap()), &tested.store.control(None))
                .unwrap();
            written += size;
            let stats = tested.stats();
            assert!(
                written < 70 << 20 || stats.object_bytes * 100 >= stats.budget_bytes * 85,
                "{sizes:?}: {stats:?}"
            );
            if written > 400 << 20 {
                break;
            }
        }
    }
}

#[test]
fn a_large_object_fits_a_fragmented_arena() {
    let (tested, _directory) = in_memory("size=16M");
    (0..240)
        .for_each(|index| assert_eq!(tested.put(&format!("{}/{index}", index % 2), BLOCK), Outcome::Done));
    assert_eq!(tested.purge("0/"), 120);
    let (large, mut item) = (bytes_for(1, 6 << 20), Item::new(Name::new("large").unwrap()));
    assert_eq!(tested.put("large", &large), Outcome::Done);
    assert_eq!(tested.stats().objects, 121);
    assert!(tested.store.borrow(&mut item, &tested.store.control(None)).unwrap().unwrap().bytes() == large);
}
