//! The calls of `kvloft.h` that are measured, in safe wrappers that panic on an error.

use std::{
    ffi::{c_char, c_void},
    ptr::{null, null_mut},
};

type Handle = *mut c_void;
type Sink = extern "C" fn(user: *mut c_void, bytes: *const u8, size: usize);

#[repr(C)]
struct Worker {
    id: u64,
    rank: u32,
}

#[repr(C)]
pub struct Prompt<'a> {
    struct_size: u32,
    pub flags: u32,
    tokens: Option<&'a u32>,
    n_tokens: usize,
    hashes: Option<&'a u64>,
    n_hashes: usize,
    pub lora: *const c_char,
    pub salt: *const c_char,
    pub media: *const [u64; 2],
    pub n_media: usize,
}

#[repr(C)]
struct IndexOptions {
    struct_size: u32,
    block_tokens: u32,
    max_bytes: u64,
    filter: Handle,
    rest: [u64; 3],
}

#[repr(C)]
struct FilterOptions {
    struct_size: u32,
    max_kicks: u32,
    blocks: u64,
    seed: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Overlap {
    pub worker_id: u64,
    rank: u32,
    pub blocks: [u32; 3],
}

#[repr(C)]
pub struct BatchReport {
    struct_size: u32,
    pub outcome: u32,
    next_sequence: u64,
    rank: u32,
    pub applied_events: u32,
    rest: [u32; 42],
}

#[repr(C)]
struct LaneMatches {
    struct_size: u32,
    online: u32,
    blocks: [u32; 16],
}

#[link(name = "kvloft")]
unsafe extern "C" {
    fn kvloft_routing_hashes(
        prompt: &Prompt,
        block_tokens: u32,
        hashes: *mut u64,
        chain: *mut u64,
        capacity: usize,
        count: &mut usize,
    ) -> i32;
    #[cfg(test)]
    fn kvloft_routing_media_hash(identifier: *const c_char, hash: &mut u64) -> i32;
    fn kvloft_index_open(options: &IndexOptions, index: &mut Handle) -> i32;
    fn kvloft_index_close(index: Handle) -> i32;
    fn kvloft_index_insert(
        index: Handle,
        worker: Worker,
        tier: u32,
        parent: Option<&u64>,
        ids: *const u64,
        n_ids: usize,
        blocks: &Prompt,
    ) -> i32;
    fn kvloft_index_remove(index: Handle, worker: Worker, tier: u32, ids: *const u64, n_ids: usize) -> i32;
    fn kvloft_index_apply(
        index: Handle,
        worker: Worker,
        mode: u32,
        sequence: u64,
        payload: *const u8,
        size: usize,
        report: &mut BatchReport,
    ) -> i32;
    fn kvloft_index_query(
        index: Handle,
        prompt: &Prompt,
        overlaps: *mut Overlap,
        capacity: usize,
        count: &mut usize,
    ) -> i32;
    fn kvloft_filter_open(options: &FilterOptions, filter: &mut Handle) -> i32;
    fn kvloft_filter_close(filter: Handle) -> i32;
    fn kvloft_filter_publish(filter: Handle, kind: u32, sink: Sink, user: *mut c_void) -> i32;
    fn kvloft_replica_open(block_tokens: u32, seed: u64, replica: &mut Handle) -> i32;
    fn kvloft_replica_close(replica: Handle) -> i32;
    fn kvloft_replica_apply(replica: Handle, lane: u32, message: *const u8, size: usize) -> i32;
    fn kvloft_replica_query(replica: Handle, prompt: &Prompt, matches: &mut LaneMatches) -> i32;
}

impl<'a> Prompt<'a> {
    fn new(tokens: &'a [u32], hashes: &'a [u64]) -> Self {
        Self {
            struct_size: size_of::<Self>() as u32,
            flags: 0,
            tokens: tokens.first(),
            n_tokens: tokens.len(),
            hashes: hashes.first(),
            n_hashes: hashes.len(),
            lora: null(),
            salt: null(),
            media: null(),
            n_media: 0,
        }
    }

    pub fn of_tokens(tokens: &'a [u32]) -> Self {
        Self::new(tokens, &[])
    }

    pub fn of_hashes(hashes: &'a [u64]) -> Self {
        Self::new(&[], hashes)
    }

    /// Its blocks' hashes and chain hashes.
    pub fn routing_hashes(&self, block_tokens: usize) -> (Vec<u64>, Vec<u64>) {
        let room = self.n_hashes + self.n_tokens / block_tokens;
        let (mut hashes, mut chain, mut count) = (vec![0; room], vec![0; room], 0);
        call!(kvloft_routing_hashes(
            self,
            block_tokens as u32,
            hashes.as_mut_ptr(),
            chain.as_mut_ptr(),
            room,
            &mut count
        ));
        hashes.truncate(count);
        chain.truncate(count);
        (hashes, chain)
    }
}

#[cfg(test)]
pub fn media_hash(identifier: &std::ffi::CStr) -> u64 {
    let mut hash = 0;
    call!(kvloft_routing_media_hash(identifier.as_ptr(), &mut hash));
    hash
}

macro_rules! handle {
    ($name:ident, $close:ident) => {
        pub struct $name(Handle);

        // SAFETY: the header lets any threads share a handle.
        unsafe impl Sync for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                call!($close(self.0));
            }
        }
    };
}

handle!(Index, kvloft_index_close);
handle!(Filter, kvloft_filter_close);
handle!(Replica, kvloft_replica_close);

fn worker(number: usize) -> Worker {
    Worker { id: number as u64, rank: 0 }
}

impl Index {
    pub fn open(block_tokens: usize, filter: Option<&Filter>) -> Self {
        let (struct_size, block_tokens) = (size_of::<IndexOptions>() as u32, block_tokens as u32);
        let filter = filter.map_or(null_mut(), |filter| filter.0);
        let options = IndexOptions { struct_size, block_tokens, max_bytes: 0, filter, rest: [0; 3] };
        let mut index = Self(null_mut());
        call!(kvloft_index_open(&options, &mut index.0));
        index
    }

    pub fn insert(&self, number: usize, parent: Option<u64>, ids: &[u64], hashes: &[u64]) {
        let blocks = Prompt::of_hashes(hashes);
        call!(kvloft_index_insert(
            self.0,
            worker(number),
            0,
            parent.as_ref(),
            ids.as_ptr(),
            ids.len(),
            &blocks
        ));
    }

    pub fn remove(&self, number: usize, ids: &[u64]) {
        call!(kvloft_index_remove(self.0, worker(number), 0, ids.as_ptr(), ids.len()));
    }

    pub fn apply(&self, number: usize, sequence: u64, payload: &[u8]) -> BatchReport {
        let struct_size = size_of::<BatchReport>() as u32;
        let mut report = BatchReport {
            struct_size,
            outcome: 0,
            next_sequence: 0,
            rank: 0,
            applied_events: 0,
            rest: [0; 42],
        };
        call!(kvloft_index_apply(
            self.0,
            worker(number),
            0,
            sequence,
            payload.as_ptr(),
            payload.len(),
            &mut report
        ));
        report
    }

    pub fn query(&self, prompt: &Prompt, rows: &mut [Overlap]) -> usize {
        let mut count = 0;
        call!(kvloft_index_query(self.0, prompt, rows.as_mut_ptr(), rows.len(), &mut count));
        count
    }
}

impl Filter {
    pub const DELTA: u32 = 0;
    pub const SNAPSHOT: u32 = 1;

    pub fn open(blocks: usize) -> Self {
        let struct_size = size_of::<FilterOptions>() as u32;
        let options = FilterOptions { struct_size, max_kicks: 0, blocks: blocks as u64, seed: 0 };
        let mut filter = Self(null_mut());
        call!(kvloft_filter_open(&options, &mut filter.0));
        filter
    }

    pub fn publish<F: FnMut(&[u8])>(&self, kind: u32, mut take: F) {
        extern "C" fn sink<F: FnMut(&[u8])>(user: *mut c_void, bytes: *const u8, size: usize) {
            // SAFETY: `user` is the closure below, and kvloft lends the bytes for the call.
            unsafe { (*user.cast::<F>())(std::slice::from_raw_parts(bytes, size)) }
        }
        call!(kvloft_filter_publish(self.0, kind, sink::<F>, (&raw mut take).cast()));
    }
}

impl Replica {
    pub fn open(block_tokens: usize) -> Self {
        let mut replica = Self(null_mut());
        call!(kvloft_replica_open(block_tokens as u32, 0, &mut replica.0));
        replica
    }

    pub fn apply(&self, lane: usize, message: &[u8]) {
        call!(kvloft_replica_apply(self.0, lane as u32, message.as_ptr(), message.len()));
    }

    pub fn query(&self, prompt: &Prompt) -> [u32; 16] {
        let mut matches =
            LaneMatches { struct_size: size_of::<LaneMatches>() as u32, online: 0, blocks: [0; 16] };
        call!(kvloft_replica_query(self.0, prompt, &mut matches));
        matches.blocks
    }
}
