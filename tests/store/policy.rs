//! The default policy against LRU, in a directory.

#[path = "../policy/traffic.rs"]
mod traffic;

use std::{fs, os::unix::fs::FileExt};

use traffic::{Requests, Traffic};

use super::*;

/// About 480 objects of one page.
const OPTIONS: &str = "size=3M&objects=1500";

/// The handles take turns to get each request's prefix and put the rest.
fn hit_percent(handles: &[Tested], requests: &Requests) -> f64 {
    let mut hits = 0;
    for (ids, tested) in requests.iter().zip(handles.iter().cycle()) {
        let names = Vec::from_iter(ids.iter().map(u64::to_string));
        let found =
            names.iter().take_while(|name| tested.get(name, name.as_bytes()) == Outcome::Done).count();
        for (index, name) in names.iter().enumerate().skip(found) {
            let kin = Kin { parent: names[..index].last().cloned(), ..Kin::default() };
            assert_eq!(tested.put_with(name, name.as_bytes(), &kin), Outcome::Done);
        }
        hits += found;
    }
    100.0 * hits as f64 / requests.iter().map(Vec::len).sum::<usize>() as f64
}

/// Two handles on one fresh store.
fn open(policy: &str) -> ([Tested; 2], TempDir) {
    let [directory, _] = directories();
    ([(); 2].map(|()| Tested::open(directory.path(), &format!("{OPTIONS}{policy}"))), directory)
}

fn against_lru(requests: &Requests) -> f64 {
    let [default, lru] = ["", "&policy=lru"].map(|policy| {
        let (handles, _directory) = open(policy);
        let percent = hit_percent(&handles, requests);
        assert_eq!(handles[0].faults(), 0);
        percent
    });
    println!("{default:.2}% against LRU's {lru:.2}%");
    default - lru
}

#[test]
fn the_default_keeps_popular_documents_that_lru_loses() {
    assert!(against_lru(&Traffic::new(1).documents(3000, 25)) > 8.0);
}

#[test]
fn the_default_lets_go_when_only_recency_counts_again() {
    let mut traffic = Traffic::new(2);
    let (before, after) =
        (traffic.documents(1500, 25), traffic.sessions(1500, 5.0, |turn| f64::from(turn < 2)));
    let [default, lru] = ["", "&policy=lru"].map(|policy| {
        let (handles, _directory) = open(policy);
        hit_percent(&handles, &before);
        hit_percent(&handles, &after)
    });
    assert!(default > lru - 2.0 && lru > 40.0, "{default}% against {lru}%");
}

#[test]
fn the_policy_learns_again_after_its_state_is_overwritten() {
    let mut traffic = Traffic::new(3);
    let (handles, directory) = open("");
    let sound = hit_percent(&handles, &traffic.documents(2000, 25));
    // The tuner and the history lie just before the page bitmap and links, which end the table.
    let table = fs::File::options().write(true).open(directory.path().join("kvloft.table")).unwrap();
    let span = 40_000;
    table.write_all_at(&bytes_for(1, span), table.metadata().unwrap().len() - span as u64).unwrap();
    let requests = traffic.documents(9000, 25);
    hit_percent(&handles, &requests[..7000].to_vec());
    let recovered = hit_percent(&handles, &requests[7000..].to_vec());
    assert!(recovered > sound - 4.0, "{recovered}% after {sound}%");
}

#[test]
fn an_unknown_policy_is_refused() {
    let [directory, _] = directories();
    let error = Tested::try_open(directory.path(), "policy=lfu").err().unwrap();
    assert!(error.to_string().contains("policy is \"lfu\", which is not adaptive or lru"), "{error}");
}
