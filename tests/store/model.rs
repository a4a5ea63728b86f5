//! Seeded random calls from two handles, against a plain map.

use std::collections::BTreeMap;

use fastrand::Rng;
use kvloft::store::{Borrow, Eviction};

use super::*;

struct Run {
    handles: [Tested; 2],
    model: BTreeMap<String, Vec<u8>>,
    borrows: Vec<(String, Borrow, Vec<u8>)>,
    /// The store is too small for all the names, so a put may evict.
    is_tight: bool,
    rng: Rng,
}

impl Run {
    fn name(&mut self) -> String {
        format!("{}/{}", self.rng.u8(..4), self.rng.u8(..25))
    }

    /// Takes into the model what the store chose to evict, which is never something borrowed.
    fn follow_evictions(&mut self) {
        let held =
            |name: &String, bytes: &Vec<u8>| self.borrows.iter().any(|it| (&it.0, &it.2) == (name, bytes));
        self.model.retain(|name, bytes| {
            let stays = self.handles[0].has(name);
            assert!(stays || !held(name, bytes), "{name} was evicted while it was borrowed");
            stays
        });
    }

    fn put(&mut self, handle: usize, name: String) {
        let size = 8 + self.rng.usize(..1 << self.rng.clone().u8(1..19));
        let bytes = bytes_for(self.rng.u64(..), size);
        let kin = Kin {
            parent: Some(self.name()).filter(|parent| self.rng.bool() && *parent != name),
            group: Some(format!("g{}", self.rng.u8(..40))).filter(|_| self.rng.u8(..4) == 0),
            priority: self.rng.i8(-1..2),
        };
        match self.handles[handle].put_with(&name, &bytes, &kin) {
            Outcome::Done => {
                assert!(self.handles[1 - handle].has(&name));
                self.model.entry(name).or_insert(bytes);
            }
            outcome => {
                assert!(outcome == Outcome::NoRoom && self.is_tight && !self.model.contains_key(&name))
            }
        }
        if self.is_tight {
            self.follow_evictions();
        }
    }

    fn step(&mut self) {
        let (handle, name) = (self.rng.usize(..2), self.name());
        let (tested, expected) = (&self.handles[handle], self.model.get(&name));
        let (store, control) = (&tested.store, tested.store.control(None));
        match self.rng.u8(..100) {
            0..40 => self.put(handle, name),
            40..75 => match expected {
                Some(bytes) => {
                    assert_eq!(tested.get(&name, bytes), Outcome::Done);
                    assert_eq!(tested.get(&name, &bytes[1..]), Outcome::WrongSize);
                }
                None => assert_eq!(tested.get(&name, &[0]), Outcome::Missing),
            },
            75..83 => {
                let borrow = store.borrow(&mut Item::new(Name::new(&name).unwrap()), &control).unwrap();
                assert_eq!(borrow.as_ref().map(Borrow::bytes), expected.map(Vec::as_slice));
                self.borrows
                    .extend(borrow.zip(expected).map(|(borrow, bytes)| (name, borrow, bytes.clone())));
            }
            83..93 if !self.borrows.is_empty() => {
                let (_, borrow, bytes) = self.borrows.swap_remove(self.rng.usize(..self.borrows.len()));
                assert!(borrow.bytes() == bytes);
                borrow.release().unwrap();
            }
            93..97 => {
                let (eviction, before) =
                    (store.evict(Name::new(&name).unwrap(), &control).unwrap(), self.model.len());
                assert_eq!(eviction == Eviction::Missing, expected.is_none());
                self.follow_evictions();
                let gone = if let Eviction::Evicted { objects, .. } = eviction { objects } else { 0 };
                assert_eq!((before - self.model.len()) as u64, gone);
            }
            97 => {
                let (prefix, before) = (&name[..3], self.model.len());
                self.model.retain(|name, _| !name.starts_with(prefix));
                assert_eq!(tested.purge(prefix), (before - self.model.len()) as u64);
            }
            98 => self.handles[handle] = Tested::open(&tested.path, ""),
            _ => {
                let listed: BTreeMap<_, _> = store
                    .list(0, &control)
                    .unwrap()
                    .into_iter()
                    .map(|it| (it.name, it.size as usize))
                    .collect();
                assert_eq!(
                    listed,
                    self.model.iter().map(|(name, it)| (name.clone().into(), it.len())).collect()
                );
            }
        }
    }
}

#[test]
fn the_store_agrees_with_a_map() {
    for seed in 0..8 {
        for directory in directories() {
            let is_tight = seed % 4 != 0;
            let options = ["size=32M", "size=1M&objects=80", "size=1M", "size=2M&objects=200"][seed % 4];
            let handles = [(); 2].map(|()| Tested::open(directory.path(), options));
            let rng = Rng::with_seed(seed as u64);
            let mut run = Run { handles, model: BTreeMap::new(), borrows: Vec::new(), is_tight, rng };
            (0..3000).for_each(|_| run.step());
            run.borrows.clear();
            assert_eq!(run.handles[0].faults(), 0, "seed {seed}");
            run.handles[1].assert_all_room_can_be_used();
        }
    }
}

#[test]
fn threads_never_read_wrong_bytes() {
    for directory in directories() {
        let tested = Tested::open(directory.path(), "size=2M");
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let (tested, mut rng) = (&tested, Rng::with_seed(seed));
                scope.spawn(move || {
                    for _ in 0..3000 {
                        let id = rng.u64(..60);
                        let (name, bytes) = (id.to_string(), bytes_for(id, 1 + id as usize * 3000));
                        let outcome =
                            if rng.bool() { tested.put(&name, &bytes) } else { tested.get(&name, &bytes) };
                        assert!(matches!(outcome, Outcome::Done | Outcome::Missing), "{outcome:?}");
                    }
                });
            }
        });
        assert_eq!(tested.faults(), 0);
    }
}

#[test]
fn no_commit_outruns_a_purge() {
    let [memory, _] = directories();
    let tested = Tested::open(memory.path(), "size=2M&objects=300");
    let (store, names) = (&tested.store, (0..256).map(|index| format!("{index:0255}")).collect::<Vec<_>>());
    for round in 0..1000 {
        let reserve = |name: &String| {
            let mut item = Item { size: 1, ..Item::new(Name::new(name).unwrap()) };
            store.reserve(&mut item, &store.control(None)).unwrap().unwrap()
        };
        let (mut rooms, start) = (names.iter().map(reserve).collect::<Vec<_>>(), std::sync::Barrier::new(2));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                start.wait();
                tested.purge("");
            });
            start.wait();
            rooms.drain(..).for_each(|room| _ = room.commit(&store.control(None)).unwrap());
        });
        assert_eq!(tested.stats().objects, 0, "round {round}");
    }
}

#[test]
#[allow(unsafe_code)]
fn a_patient_verify_does_not_wait_for_a_frozen_writer() {
    use std::{io::Write, os::fd::AsRawFd, time::Duration};

    let [memory, _] = directories();
    let options = StoreOptions { timeout: Duration::from_millis(50), ..StoreOptions::default() };
    let store = Store::connect(format!("{}?size=1M", memory.path().display()), options).unwrap();
    // As a frozen writer leaves it: a token in the lock word, and a lock on that token's byte.
    let mut table = std::fs::File::options().write(true).open(memory.path().join("kvloft.table")).unwrap();
    let byte = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 1024 + 1, l_len: 1, l_pid: 0 };
    // SAFETY: the call only reads the struct.
    assert_eq!(unsafe { libc::fcntl(table.as_raw_fd(), libc::F_OFD_SETLK, &byte) }, 0);
    table.write_all(&1u32.to_ne_bytes()).unwrap();
    let error = store.verify(0, &store.control(Some(Duration::from_secs(30)))).unwrap_err();
    assert!(error.to_string().contains("holds its lock, and the timeout of 50ms"), "{error}");
}
