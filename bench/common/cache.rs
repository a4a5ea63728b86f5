//! The resident cache's calls in `kvloft.h`, in safe wrappers that panic on an error.

use std::{
    ffi::{CStr, c_char, c_void},
    ptr::{null, null_mut},
};

type Handle = *mut c_void;
type Sink = extern "C" fn(user: Handle, bytes: *const u8, size: usize);

/// A struct that begins with its size, and is otherwise zero but for the given fields.
macro_rules! sized {
    ($name:ident { $($field:ident: $value:expr),* }) => {
        $name { struct_size: size_of::<$name>() as u32, $($field: $value,)* ..Default::default() }
    };
}

#[repr(C)]
struct Field(*const c_char, *const u8, usize);

#[repr(C)]
#[derive(Default)]
struct ResidentOptions {
    struct_size: u32,
    flags: u32,
    pool: Handle,
    n_pages: u32,
    offload: u32,
    sizes: [u64; 2],
    policy: u32,
    max_variants: u32,
}

#[repr(C)]
#[derive(Default)]
struct CacheOptions<'a> {
    struct_size: u32,
    block_tokens: u32,
    store_and_spaces: [u64; 4],
    resident: Option<&'a ResidentOptions>,
    rest: [u64; 2],
}

#[repr(C)]
pub struct Media {
    pub digest: [u8; 32],
    pub position: u64,
    pub n_tokens: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct Scope<'a> {
    struct_size: u32,
    flags: u32,
    salt: Option<&'a u8>,
    salt_size: usize,
    adapters: [u64; 2],
    media: Option<&'a Media>,
    n_media: usize,
    adapter_name: *const c_char,
}

#[repr(C)]
#[derive(Default)]
struct MatchRequest {
    struct_size: u32,
    timeout_ms: u32,
    sequence: Handle,
    rest: [u64; 6],
}

#[repr(C)]
#[derive(Default)]
pub struct MatchResult {
    struct_size: u32,
    stop: u32,
    pub n_tokens: usize,
    lease: u64,
    rest: [usize; 11],
}

#[repr(C)]
#[derive(Default)]
struct PublishRequest {
    struct_size: u32,
    timeout_ms: u32,
    sequence: Handle,
    block: usize,
    address_and_bytes: [u64; 7],
    pages: *const u32,
    n_pages: usize,
    classes: u64,
    out_pages: *mut u32,
    out_freed: *mut u32,
    media: usize,
}

#[repr(C)]
#[derive(Default)]
struct PublishResult {
    struct_size: u32,
    outcome: u32,
    reservation: Handle,
    n_duplicate: usize,
    n_stored: usize,
    rest: [usize; 3],
}

#[repr(C)]
#[derive(Default)]
struct EvictRequest {
    struct_size: u32,
    timeout_ms: u32,
    key_and_flags: [u64; 2],
    target_bytes: u64,
    limits: [u64; 3],
    out_pages: *mut u32,
    capacity: usize,
}

#[repr(C)]
#[derive(Default)]
struct EvictResult {
    struct_size: u32,
    outcome: u32,
    counts: [u64; 2],
    n_pages: usize,
}

#[link(name = "kvloft")]
unsafe extern "C" {
    fn kvloft_cache_open(identity: &Field, count: usize, options: &CacheOptions, cache: &mut Handle) -> i32;
    fn kvloft_cache_close(cache: Handle) -> i32;
    fn kvloft_sequence_new(
        cache: Handle,
        tokens: *const u32,
        count: usize,
        scope: &Scope,
        out: &mut Handle,
    ) -> i32;
    fn kvloft_sequence_key(sequence: Handle, block: usize, key: &mut [u8; 32]) -> i32;
    fn kvloft_sequence_pages(
        sequence: Handle,
        space: u32,
        pages: *mut u32,
        capacity: usize,
        count: &mut usize,
    ) -> i32;
    fn kvloft_sequence_free(sequence: Handle) -> i32;
    fn kvloft_cache_match(cache: Handle, request: &MatchRequest, result: &mut MatchResult, op: Handle)
    -> i32;
    fn kvloft_cache_acquire(
        cache: Handle,
        request: &MatchRequest,
        result: &mut MatchResult,
        op: Handle,
    ) -> i32;
    fn kvloft_lease_consume(cache: Handle, lease: u64, sequence: Handle) -> i32;
    fn kvloft_cache_publish(
        cache: Handle,
        request: &PublishRequest,
        result: &mut PublishResult,
        op: Handle,
    ) -> i32;
    fn kvloft_cache_evict(cache: Handle, request: &EvictRequest, result: &mut EvictResult) -> i32;
    fn kvloft_cache_take_events(
        cache: Handle,
        rank: u32,
        each: *const c_void,
        batch: Sink,
        user: Handle,
    ) -> i32;
}

impl<'a> Scope<'a> {
    pub fn new(salt: &'a [u8], adapter_name: &'a CStr, media: &'a [Media]) -> Self {
        sized!(Scope {
            salt: salt.first(),
            salt_size: salt.len(),
            media: media.first(),
            n_media: media.len(),
            adapter_name: adapter_name.as_ptr()
        })
    }

    pub fn none() -> Self {
        Self::new(&[], c"", &[])
    }
}

pub struct Sequence {
    handle: Handle,
    blocks: usize,
}

impl Sequence {
    /// Derives every key.
    pub fn with_keys(self) -> Self {
        call!(kvloft_sequence_key(self.handle, self.blocks - 1, &mut [0; 32]));
        self
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        call!(kvloft_sequence_free(self.handle));
    }
}

#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub block_tokens: usize,
    pub pages: usize,
    pub is_lru: bool,
    pub has_events: bool,
}

/// What a paged engine is to its prefix cache: a list of free pages, and one request at a time.
pub struct Engine {
    cache: Handle,
    block_tokens: usize,
    free: Vec<u32>,
    /// A request's block table, and then the pages that its publish frees.
    scratch: Vec<u32>,
}

impl Engine {
    pub fn new(Settings { block_tokens, pages, is_lru, has_events }: Settings) -> Self {
        let resident = sized!(ResidentOptions {
            n_pages: pages as u32,
            policy: is_lru.into(),
            flags: has_events.into()
        });
        let options = sized!(CacheOptions { block_tokens: block_tokens as u32, resident: Some(&resident) });
        let (identity, mut cache) = (Field(c"weights".as_ptr(), b"none".as_ptr(), 4), null_mut());
        call!(kvloft_cache_open(&identity, 1, &options, &mut cache));
        Self { cache, block_tokens, free: (0..pages as u32).rev().collect(), scratch: Vec::new() }
    }

    pub fn sequence(&self, tokens: &[u32], scope: &Scope) -> Sequence {
        let mut handle = null_mut();
        call!(kvloft_sequence_new(self.cache, tokens.as_ptr(), tokens.len(), scope, &mut handle));
        Sequence { handle, blocks: tokens.len() / self.block_tokens }
    }

    pub fn matched(&self, sequence: &Sequence) -> MatchResult {
        let (request, mut found) =
            (sized!(MatchRequest { sequence: sequence.handle }), sized!(MatchResult {}));
        call!(kvloft_cache_match(self.cache, &request, &mut found, null_mut()));
        found
    }

    /// Matches, acquires, evicts, publishes and releases, and gives the blocks that hit.
    pub fn serve(&mut self, sequence: Sequence) -> usize {
        let (cache, handle, mut hits) = (self.cache, sequence.handle, 0);
        self.scratch.resize(self.scratch.len().max(sequence.blocks), 0);
        let mut found = self.matched(&sequence);
        call!(kvloft_cache_acquire(
            cache,
            &sized!(MatchRequest { sequence: handle }),
            &mut found,
            null_mut()
        ));
        call!(kvloft_lease_consume(cache, found.lease, handle));
        call!(kvloft_sequence_pages(handle, 0, self.scratch.as_mut_ptr(), self.scratch.len(), &mut hits));

        let (missing, free) = (sequence.blocks - hits, self.free.len());
        if free < missing {
            self.free.resize(missing, 0);
            let room = &mut self.free[free..];
            let (count, mut evicted) = (room.len(), sized!(EvictResult {}));
            let request = sized!(EvictRequest {
                target_bytes: count as u64,
                out_pages: room.as_mut_ptr(),
                capacity: count
            });
            call!(kvloft_cache_evict(cache, &request, &mut evicted));
            assert_eq!(evicted.n_pages, count);
        }
        let (left, mut published) = (self.free.len() - missing, sized!(PublishResult {}));
        let request = sized!(PublishRequest {
            sequence: handle,
            block: hits,
            pages: self.free[left..].as_ptr(),
            n_pages: missing,
            out_freed: self.scratch.as_mut_ptr()
        });
        call!(kvloft_cache_publish(cache, &request, &mut published, null_mut()));
        assert_eq!(published.n_stored, missing);
        self.free.truncate(left);
        hits
    }

    /// The events since the last call, as vLLM's msgpack. Empty if there were none.
    pub fn batch(&self, rank: u32) -> Vec<u8> {
        extern "C" fn sink(batch: Handle, bytes: *const u8, size: usize) {
            // SAFETY: `batch` is the one below, and kvloft lends the bytes for the call.
            unsafe { (*batch.cast::<Vec<u8>>()).extend(std::slice::from_raw_parts(bytes, size)) };
        }
        let mut batch = Vec::<u8>::new();
        call!(kvloft_cache_take_events(self.cache, rank, null(), sink, (&raw mut batch).cast()));
        batch
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        call!(kvloft_cache_close(self.cache));
    }
}
