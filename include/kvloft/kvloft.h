// kvloft: the KV-cache layer for C++ LLM inference engines. Made by scripts/header; do not edit.
//
// Caveats
// - The identity is the only guard against resuming another model's state. Put everything in it.
// - Requests with equal salts share state, and can tell so by their speed. Give each tenant its own.
// - Memory lent to a submitted operation is in use until the operation has retired, whatever its status.
// - A load can end short, and its layers are signalled before they are verified. Sample no token until
//   `n_good` has been read. Use what was read from a borrow only if its release succeeds.
// - A lease that lies unused expires, by default after 30 s.
// - A handle belongs to the process that made it. After fork the child gets KVLOFT_ERROR_STALE, and
//   opens its own.
// - A store is mapped. If another program shortens its files while it is open, or the device fails under
//   its table, the process gets SIGBUS. A store's directory must not be on a network file system.
// - A callback must not throw. If the heap refuses one of the small working allocations, the process aborts.
// - A purge makes bytes unreachable, and does not overwrite them.
// - The CUDA path is untested on hardware.
//
// Conventions
// - A call returns KVLOFT_OK or an error code, and kvloft_last_error() names the cause. A miss is not an
//   error. A call that is refused for its arguments has changed nothing.
// - A pointer must be valid for its stated size, or NULL. NULL is an error unless the call allows it, its
//   array is empty, or it is the handle that the call would free. Text ends in NUL.
// - Zero a struct, then set struct_size to its sizeof, for results too. Zero is each field's default. Later
//   versions add fields at the end, so arrays of structs that may grow are passed with a stride.
// - A timeout of 0 is the store's own, 5 s unless its options say otherwise.
// - A call that takes `out_op` blocks if that is NULL, and otherwise submits the work and returns.
// - Any number of threads may pass one handle as a const pointer at once. A call that takes it without
//   const must be its only user.
// - Each function's last paragraph says what becomes of its arguments. It *keeps no pointer* once it has
//   returned, *borrows* memory until the moment that it names, or *takes* a handle and frees it.
//
// Words
//   store       Named bytes outside the engine. Each value is an object, and each backend a tier.
//   identity    Named fields that say whose state this is. A scope is what one request adds, such as a salt.
//   sequence    A request's tokens. Each `block_tokens` of them are a block, whose key covers all before it.
//   space       One kind of state in a model. A checkpoint is a space's state, captured whole at one length.
//   lease       A pinned match. Its parts are the stored objects that the engine needs to resume.
//   pool        The engine's KV memory. A page is one block's slot, and is resident while the cache owns it.
//   provenance  A digest of how state was computed. State that passed through a lossy encoding is tainted.
//   worker      An engine, as a router's index knows it.
//
// A request, for an engine whose state is bytes
//   once        kvloft_store_connect, kvloft_cache_open
//   restore     kvloft_sequence_new, kvloft_cache_acquire, kvloft_lease_borrow and kvloft_borrow_release for
//               each part, kvloft_lease_release
//   afterwards  kvloft_cache_publish for each new block, kvloft_sequence_free
// A paged engine makes a kvloft_pool, and calls kvloft_cache_load and kvloft_cache_save in place of borrows
// and publishes. The store and the index can each be used alone.
//
// Below are constants, handles, structs, status codes and functions. The functions come in this order:
// errors and logging, operations, store, digests, cache, sequences, leases, publish and evict, pools, views,
// NIXL, transfers, exports, resident pages, routing hashes, filter, index, metrics, records.

#ifndef KVLOFT_H
#define KVLOFT_H

#include <stddef.h>
#include <stdint.h>

// ---- Log levels, for `kvloft_set_log`
#define KVLOFT_LOG_ERROR 1

#define KVLOFT_LOG_WARNING 2

#define KVLOFT_LOG_INFO 3

#define KVLOFT_LOG_DEBUG 4

// ---- What became of an item: `kvloft_item.outcome`
//
// It is not known what became of the item; the call's status says why. A zeroed item says this.
#define KVLOFT_ITEM_FAILED 0

// Found, read or stored. A put of a name that is there already is done, and changes nothing.
#define KVLOFT_ITEM_DONE 1

// No tier has it.
#define KVLOFT_ITEM_MISSING 2

// The memory given is not of the object's size, which is in `object_size`.
#define KVLOFT_ITEM_WRONG_SIZE 3

// The object failed its check, and has been dropped.
#define KVLOFT_ITEM_DAMAGED 4

// The object is larger than the store, or than what may be evicted for it just now.
#define KVLOFT_ITEM_NO_ROOM 5

// The disk has taken its bytes for the day: see the URL option daily_writes.
#define KVLOFT_ITEM_WRITE_LIMIT 6

// The most that `kvloft_item.metadata` holds.
#define KVLOFT_MAX_METADATA_BYTES 32

// ---- What a tier is: `kvloft_stats.medium`
//
// A directory on tmpfs.
#define KVLOFT_TIER_MEMORY 1

// Any other directory.
#define KVLOFT_TIER_DISK 2

#define KVLOFT_TIER_MOONCAKE 3

#define KVLOFT_TIER_VALKEY 4

// ---- Types of memory, and a flag, for `kvloft_region`
#define KVLOFT_MEMORY_HOST 0

// Host memory that the caller has page-locked. It needs no CUDA driver.
#define KVLOFT_MEMORY_PINNED 1

// Registering this loads the CUDA driver. With no driver or device it is `KVLOFT_ERROR_UNSUPPORTED`.
#define KVLOFT_MEMORY_CUDA 2

// A range of an open regular file. It has offsets and no addresses.
#define KVLOFT_MEMORY_FILE 3

// The region is another process's, and kvloft neither checks nor touches it. A pool over such regions
// describes a peer's pages for NIXL, and refuses saves, loads and copies.
#define KVLOFT_REGION_REMOTE 1

// ---- Kinds of space, and a flag, for `kvloft_space`
//
// Paged KV: a page for each block. A length is resumed from all the pages before it.
#define KVLOFT_SPACE_PAGED 0

// A checkpoint holds the whole state at a block's end. It is never encoded lossily.
#define KVLOFT_SPACE_RECURRENT 1

// A sliding window with a page for each block. A length is resumed from the pages of its window.
#define KVLOFT_SPACE_WINDOW 2

// A sliding window that is captured whole, in checkpoints.
#define KVLOFT_SPACE_RING 3

// Outputs for media, keyed by their digests and kept in the store. It takes no part in a match of tokens.
#define KVLOFT_SPACE_ENCODER 4

// No prefix of the space can be resumed. The model then starts warm only from `kvloft_cache_adopt`.
#define KVLOFT_SPACE_NOT_CACHEABLE 1

// ---- Kinds of step, and two flags, for `kvloft_step`
//
// The engine is about to compute on the sequence. Until the next advance, a snapshot, restore, demote or
// promote is `KVLOFT_ERROR_BUSY`.
#define KVLOFT_STEP_BEGIN 1

#define KVLOFT_STEP_PREFILL 2

#define KVLOFT_STEP_DECODE 3

// The engine keeps a copy of the ring and recurrent state at the step's end, so it can return there.
#define KVLOFT_STEP_CAPTURED 1

// The engine itself made the state lossy, from the step's first token on.
#define KVLOFT_STEP_TAINTED 2

// In a list of pages, a block that has none.
#define KVLOFT_NO_PAGE 4294967295

// ---- Which state a request takes: `kvloft_match_request.accept`
//
// A deterministic request: only state that has passed through no lossy encoding.
#define KVLOFT_ACCEPT_CLEAN 0

// Tainted state too, where no clean state goes as far. An acquire that takes some taints its sequence.
#define KVLOFT_ACCEPT_BEST_EFFORT 1

// Only clean state with the provenance that the sequence would get itself, if it prefilled the rest of its
// tokens in steps of `step_tokens`. The match ends where a step does.
#define KVLOFT_ACCEPT_EXACT 2

// ---- Why a match is no longer: `kvloft_match_result.stop`
//
// The match has every whole block before the last token, or up to `max_tokens`.
#define KVLOFT_STOP_COMPLETE 1

// The next block is in no tier.
#define KVLOFT_STOP_MISSING 2

// The timeout passed before the search ended.
#define KVLOFT_STOP_DEADLINE 3

// A tier of a stack could not be asked. If nothing else could serve, the call fails instead.
#define KVLOFT_STOP_TIER_DOWN 4

// The paged spaces go further, but another space has no state there.
#define KVLOFT_STOP_NO_CHECKPOINT 5

// What comes next is there, but tainted.
#define KVLOFT_STOP_TAINTED 6

// A space has `KVLOFT_SPACE_NOT_CACHEABLE`.
#define KVLOFT_STOP_NOT_CACHEABLE 7

// The most tiers in a store's URL.
#define KVLOFT_MAX_TIERS 8

// ---- What became of a publish: `kvloft_publish_result.outcome`
#define KVLOFT_PUBLISH_STORED 1

// The block was there already, and the first writer's bytes stay.
#define KVLOFT_PUBLISH_DUPLICATE 2

// There is no room for it, or the disk has taken its bytes for the day. Pages are also refused when the
// block before them is not resident or was purged, when the quota of variants has no place for them, and in
// any further space when the sequence does not hold their blocks in the first paged one.
#define KVLOFT_PUBLISH_REFUSED 3

// Write the bytes into the reservation, and commit it.
#define KVLOFT_PUBLISH_RESERVED 4

// ---- Flags of a `kvloft_evict_request`
//
// Only say what would be freed, and change nothing.
#define KVLOFT_EVICT_DRY_RUN 1

// Change nothing unless the target can be met.
#define KVLOFT_EVICT_ALL_OR_NOTHING 2

// ---- What became of an eviction: `kvloft_evict_result.outcome`
#define KVLOFT_EVICT_DONE 1

// The key's block was nowhere.
#define KVLOFT_EVICT_MISSING 2

// A lease, sequence, transfer, borrow or reservation holds the key's block. It stays in that tier and
// the slower ones.
#define KVLOFT_EVICT_PINNED 3

// The target cannot be met within the limits.
#define KVLOFT_EVICT_SHORT 4

// ---- What a plane holds: `element` of `kvloft_plane` and `kvloft_shape`
//
// Opaque, so never encoded lossily.
#define KVLOFT_ELEMENT_BYTES 0

#define KVLOFT_ELEMENT_F16 1

#define KVLOFT_ELEMENT_BF16 2

#define KVLOFT_ELEMENT_F32 3

// The most axes of a `kvloft_plane`.
#define KVLOFT_MAX_AXES 4

// ---- Common layouts: `kvloft_shape.order`
//
// One tensor of [page][layer][part].
#define KVLOFT_ORDER_CONTIGUOUS 0

// A tensor of [page][part] for each layer.
#define KVLOFT_ORDER_LAYER_PAGE_PART 1

// A tensor of [part][page] for each layer.
#define KVLOFT_ORDER_LAYER_PART_PAGE 2

// ---- For `kvloft_pool_view` and its spans
//
// In place of a layer: whole blocks.
#define KVLOFT_ALL_LAYERS 4294967295

// Shares its pages with other readers and with saves. Do not write through it.
#define KVLOFT_VIEW_READ_ONLY 0

// Shuts every other view and transfer out of its pages, in all their layers.
#define KVLOFT_VIEW_WRITABLE 1

// The `file_offset` of a span that is memory.
#define KVLOFT_NOT_A_FILE 18446744073709551615ull

// ---- NIXL's types of memory, for `kvloft_nixl_*`
//
// The `nixl_mem_t` of host and pinned memory.
#define KVLOFT_NIXL_DRAM 0

#define KVLOFT_NIXL_VRAM 1

#define KVLOFT_NIXL_FILE 4

// ---- Encodings: `kvloft_export_request.encoding`
//
// The state's own bytes.
#define KVLOFT_ENCODING_LOSSLESS 0

// 8 bits an element, and a peak for each 32. It taints the state. Only for planes of F16, BF16 or F32.
#define KVLOFT_ENCODING_Q8 1

// As Q8, with 4 bits an element.
#define KVLOFT_ENCODING_Q4 2

// ---- Actions of a `kvloft_export_request`
//
// Leaves the state as it is.
#define KVLOFT_EXPORT_SNAPSHOT 0

// Frees the range when it is done: the sequence lacks it until a promote, and the engine may reuse those of
// its pages that were not published.
#define KVLOFT_EXPORT_DEMOTE 1

// How much of an export `kvloft_export_describe` reads.
#define KVLOFT_ENVELOPE_BYTES 256

// ---- Actions of a `kvloft_import_request`
//
// Replaces all that the space has.
#define KVLOFT_IMPORT_RESTORE 0

// Brings back a range that was demoted.
#define KVLOFT_IMPORT_PROMOTE 1

// ---- Offload, policy and a flag, for `kvloft_resident_options`
//
// Blocks reach the store only when the engine saves them.
#define KVLOFT_OFFLOAD_NONE 0

// Each publish is saved behind the call. `kvloft_store_flush` waits for that.
#define KVLOFT_OFFLOAD_WRITE_THROUGH 1

// An eviction saves the blocks before it returns their pages.
#define KVLOFT_OFFLOAD_WRITE_BACK 2

// What has been reused stays longer, as far as that is seen to pay.
#define KVLOFT_POLICY_ADAPTIVE 0

#define KVLOFT_POLICY_LRU 1

// Keep events until `kvloft_cache_take_events`. With 32 MiB of them waiting, a publish is
// `KVLOFT_ERROR_BUSY`.
#define KVLOFT_RESIDENT_EVENTS 1

// ---- Kinds of `kvloft_event`
//
// For `kvloft_index_insert`.
#define KVLOFT_EVENT_STORED 1

// For `kvloft_index_remove`.
#define KVLOFT_EVENT_REMOVED 2

// For `kvloft_index_clear`. A cache's first event is this one.
#define KVLOFT_EVENT_CLEARED 3

// ---- A flag of `kvloft_prompt`
//
// The engine speculates with EAGLE: each block also covers the first token of the next.
#define KVLOFT_PROMPT_EAGLE 1

// ---- Kinds of message, for `kvloft_filter_publish`
//
// The buckets that changed since the last delta. Every replica needs every delta.
#define KVLOFT_FILTER_DELTA 0

// The whole table, for a replica that is new or has lost a delta. The others need not get it.
#define KVLOFT_FILTER_SNAPSHOT 1

// Only the number of the last delta, so that a replica notices if that one was lost.
#define KVLOFT_FILTER_HEARTBEAT 2

// How many filters one replica holds.
#define KVLOFT_REPLICA_LANES 16

// ---- Where a worker keeps a block: the `tier` of the index's calls. Each has its own block ids.
#define KVLOFT_INDEX_DEVICE 0

#define KVLOFT_INDEX_HOST 1

#define KVLOFT_INDEX_DISK 2

// For `kvloft_index_clear`.
#define KVLOFT_INDEX_ALL_TIERS 4294967295

// For `kvloft_index_remove_worker`.
#define KVLOFT_INDEX_ALL_RANKS 4294967295

// ---- A flag of `kvloft_index_options`
//
// An id that is stored twice must be removed twice. Without this, a worker's blocks are a set.
#define KVLOFT_INDEX_COUNT_COPIES 1

// ---- Modes of `kvloft_index_apply`
//
// `sequence` is the publisher's number for the batch, counted from 0.
#define KVLOFT_BATCH_NUMBERED 0

// The transport loses nothing and has no numbers; `sequence` is ignored.
#define KVLOFT_BATCH_UNNUMBERED 1

// What the worker held is forgotten, and its stream goes on from `sequence`.
#define KVLOFT_BATCH_RESTART 2

// ---- What became of a batch of events: `kvloft_batch_report.outcome`
#define KVLOFT_OUTCOME_APPLIED 0

// The batch's number was passed already, so nothing changed.
#define KVLOFT_OUTCOME_REPEATED 1

// Batches are missing, so nothing changed. Replay them from `next_sequence`, or else give this one again
// with `KVLOFT_BATCH_RESTART`.
#define KVLOFT_OUTCOME_GAP 2

// ---- For `kvloft_selection`
//
// Sets a weight to zero, since 0 in the struct means the default.
#define KVLOFT_WEIGHT_NONE -1.0

// ---- Kinds of `kvloft_metric`
#define KVLOFT_METRIC_COUNTER 0

#define KVLOFT_METRIC_GAUGE 1

#define KVLOFT_METRIC_HISTOGRAM 2

// ---- What is recorded: `kvloft_records_options.level`
//
// Configuration, counters, refusals, expired leases, damage, faults, purges and the engine's marks. A run
// that stores, evicts and purges nothing, and meets no fault, writes no rows.
#define KVLOFT_RECORDS_BASIC 0

// Also each request's keyed hashes, and each publish, eviction and move between tiers.
#define KVLOFT_RECORDS_FULL 1

// The most bytes of a label, or of a mark's name or detail.
#define KVLOFT_RECORDS_MAX_TEXT 4096

// An object's verified bytes. No eviction, purge or reject reuses their room until it is released.
typedef struct kvloft_borrow kvloft_borrow;

// A prefix cache for one identity.
typedef struct kvloft_cache kvloft_cache;

// A cuckoo filter of chain hashes, which tells other sites what a pool holds. An index can fill it.
typedef struct kvloft_filter kvloft_filter;

// Knows which worker holds how much of a prompt. Writes take turns, and queries go on beside them.
typedef struct kvloft_index kvloft_index;

// The signals of a load that goes layer by layer, so that compute can overlap it.
//
// SIGNALS ARE PROVISIONAL. A block is verified only after its last layer, and a load that fails signals
// every layer. No token may be sampled, and nothing computed from the pages may be saved, until the
// operation is done and `n_good` has been read. Recompute from the first page past that count.
typedef struct kvloft_layers kvloft_layers;

// Work in flight. A call that takes `out_op` blocks when that is NULL, and otherwise submits the work:
// it then borrows everything that it was given until the operation has retired. A submit does no IO,
// and is all or nothing: a full queue is `KVLOFT_ERROR_BUSY`.
typedef struct kvloft_op kvloft_op;

// An engine's KV memory, addressed by page number.
typedef struct kvloft_pool kvloft_pool;

// Copies of other sites' filters, one in each lane.
typedef struct kvloft_replica kvloft_replica;

// Room for an object that nobody sees until it is committed.
typedef struct kvloft_reservation kvloft_reservation;

// A request's tokens and their keys, and the resident pages that it holds.
typedef struct kvloft_sequence kvloft_sequence;

// A connection to a store: named bytes outside the engine.
typedef struct kvloft_store kvloft_store;

// Whole blocks or one layer of some pages, which it holds until it is released.
typedef struct kvloft_view kvloft_view;

// `KVLOFT_OK` or a `KVLOFT_ERROR_*` code. `kvloft_last_error` names the cause. A miss is not an error.
typedef int32_t kvloft_status;

// Takes one log line, which lasts for the call. It may run on any thread, several at once, and must
// not throw. It may call kvloft, but the call that logs waits for it, and what those calls log is dropped.
typedef void (*kvloft_log_fn)(void *user, uint32_t level, const char *message);

// How far an operation has come. Its results are final once it is done, and its memory is free once it has
// retired.
typedef struct kvloft_op_state {
  uint32_t struct_size;
  // What the blocking call would have returned, once `done` is 1. `kvloft_last_error` names the cause.
  kvloft_status status;
  // 1 once the status and the results are final.
  uint32_t done;
  // 1 once kvloft no longer uses the caller's memory, whatever the status.
  uint32_t retired;
  uint64_t bytes_moved;
  uint64_t bytes_total;
} kvloft_op_state;

typedef struct kvloft_store_options {
  uint32_t struct_size;
  // For calls that pass a timeout of 0. The default is 5 s.
  uint32_t timeout_ms;
  // For each tier. By default a server gets 5 s, and a directory 5 minutes, since making one in memory
  // touches all of it.
  uint32_t connect_timeout_ms;
  // How many threads share a large copy, the caller's included. The default is the cores, at most 4.
  uint32_t copy_threads;
  // How many submitted reads may be in flight, and as many writes. The default is 4,096.
  uint64_t max_ops;
  // And with how many bytes. The default is 64 GiB. A larger operation is let in when it is alone.
  uint64_t max_bytes;
} kvloft_store_options;

// One piece of an object in the caller's memory: `size` bytes at `data`, or at `offset` in a region.
typedef struct kvloft_segment {
  // NULL when `region` is set. A put only reads it.
  void *data;
  uint64_t size;
  // From `kvloft_store_register`, or 0.
  uint64_t region;
  uint64_t offset;
} kvloft_segment;

// One object of a batch. Start from all zeros, and pass `sizeof(kvloft_item)` as the stride.
typedef struct kvloft_item {
  // 1 to 255 bytes.
  const char *name;
  // A put's source or a get's destination, in one piece. A put only reads it.
  void *data;
  // The size of `data`, or how much to reserve.
  uint64_t size;
  // In place of `data` and `size`: the object's pieces, in order.
  const struct kvloft_segment *segments;
  size_t n_segments;
  // The object without which this one is useless, or NULL. It is evicted after this one. Give this and
  // the next two to a put, and also to a read that may promote the object to a faster tier.
  const char *parent;
  // Any name, or NULL. The objects that name one group are evicted together.
  const char *group;
  // -128 to 127. Lower priorities are evicted first.
  int32_t priority;
  // Out: a `KVLOFT_ITEM_*`.
  uint32_t outcome;
  // Out: the object's true size.
  uint64_t object_size;
  // Given to a put, checked with the object, and filled in by a hit.
  uint8_t metadata[KVLOFT_MAX_METADATA_BYTES];
  size_t metadata_size;
} kvloft_item;

// What to purge: the objects that meet every condition that is set. At least one must be.
typedef struct kvloft_purge_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  // Names that begin with this text. "" is every name.
  const char *prefix;
  // A tenant's state, under every identity. Not NULL with a size of 0 is the state that has no salt.
  const void *salt;
  size_t salt_size;
  // The 16 bytes from `kvloft_cache_identity`: that identity's state, of every tenant.
  const uint8_t *identity;
} kvloft_purge_request;

// One tier's figures. Those from `budget_bytes` on are 0 for a server.
typedef struct kvloft_stats {
  uint32_t struct_size;
  // How many tiers the store has.
  uint32_t n_tiers;
  // A `KVLOFT_TIER_*`.
  uint32_t medium;
  // 1 while its breaker is open. It closes by itself when the tier is back.
  uint32_t is_down;
  // This handle's writes behind to the tier: those still to come, and those that it gave up.
  uint64_t queued_writes;
  uint64_t dropped_writes;
  uint64_t budget_bytes;
  uint64_t table_bytes;
  // Room for objects, and so the size of the largest.
  uint64_t capacity_bytes;
  // Room that no object, reservation or pin takes.
  uint64_t free_bytes;
  // The sum of the objects' sizes.
  uint64_t object_bytes;
  uint64_t pinned_bytes;
  uint64_t objects;
  uint64_t max_objects;
  // Open handles, in every process.
  uint64_t handles;
  // By every process, in the last day.
  uint64_t written_bytes;
} kvloft_stats;

// Memory to register.
typedef struct kvloft_region {
  uint32_t struct_size;
  // A `KVLOFT_MEMORY_*`. Segments can name host and pinned memory, and planes any.
  uint32_t memory_type;
  // NULL for a file.
  void *data;
  uint64_t size;
  // The CUDA device's ordinal, or the file's descriptor.
  uint32_t device_id;
  // 0 or `KVLOFT_REGION_REMOTE`.
  uint32_t flags;
  // Where the region starts in its file.
  uint64_t file_offset;
} kvloft_region;

// A BLAKE3 hash.
typedef struct kvloft_digest {
  uint8_t bytes[32];
} kvloft_digest;

// One field of an identity, such as "weights" and their digest.
typedef struct kvloft_field {
  const char *name;
  const void *value;
  size_t value_size;
} kvloft_field;

// One kind of state in a model. A length can be resumed only if every space can resume it.
typedef struct kvloft_space {
  // `KVLOFT_SPACE_PAGED`, `_RECURRENT`, `_WINDOW`, `_RING` or `_ENCODER`.
  uint32_t kind;
  // Raise this when the meaning of the space's bytes changes.
  uint32_t version;
  // For a ring or recurrent space: tokens, in whole blocks. The default is 2,048, rounded up.
  uint32_t checkpoint_interval;
  // For a paged window: how many tokens it attends to, the newest included.
  uint32_t window_tokens;
  // `KVLOFT_SPACE_NOT_CACHEABLE`.
  uint32_t flags;
  // The space's resident pages, of which a checkpoint takes one. If all three are 0, they are as in the
  // resident options.
  uint32_t n_pages;
  uint64_t page_bytes;
  const struct kvloft_pool *pool;
} kvloft_space;

// Makes a cache keep track of the engine's own pages. The engine allocates them, a publish gives them to
// the cache, and an eviction gives them back.
typedef struct kvloft_resident_options {
  uint32_t struct_size;
  // `KVLOFT_RESIDENT_*`.
  uint32_t flags;
  // Needed to offload and to fetch. No page that one of its views or transfers holds is evicted.
  const struct kvloft_pool *pool;
  // Page numbers lie below this. The default is the pool's count.
  uint32_t n_pages;
  // A `KVLOFT_OFFLOAD_*`.
  uint32_t offload;
  // What a block is charged. The default is the pool's size of a page, or 1.
  uint64_t page_bytes;
  // A publish displaces other blocks to keep the first paged space within this. The default is all its
  // pages.
  uint64_t max_bytes;
  // A `KVLOFT_POLICY_*`.
  uint32_t policy;
  // How many variants of the same tokens are kept, up to 16. The default is 2.
  uint32_t max_variants;
} kvloft_resident_options;

// It needs a store, resident pages or both. Caches share state only if `block_tokens`, `shards` and the
// kinds and versions of their spaces are equal.
typedef struct kvloft_cache_options {
  uint32_t struct_size;
  // The default is 256.
  uint32_t block_tokens;
  // It may be NULL for a cache with resident pages.
  const struct kvloft_store *store;
  // The default is one paged space.
  const struct kvloft_space *spaces;
  size_t n_spaces;
  // `sizeof(kvloft_space)`.
  uint32_t space_stride;
  // How many parts a tensor-parallel engine stores each block in. The default is 1.
  uint32_t shards;
  // NULL for a cache that has only its store.
  const struct kvloft_resident_options *resident;
  // How long an unused lease lasts. The default is 30 seconds.
  uint32_t lease_ttl_ms;
  // Must be 0.
  uint32_t flags;
  // What leases may pin together, resident and stored. The default is half of the resident pages, or else
  // of the store's first directory, or else 4 GiB; but one lease of any size.
  uint64_t max_leased_bytes;
} kvloft_cache_options;

// Anything that changes the weights for a request, such as a LoRA adapter or a control vector.
typedef struct kvloft_adapter {
  // Of its contents, never of its name.
  struct kvloft_digest digest;
  float scale;
} kvloft_adapter;

// An image or sound, and the placeholder tokens that stand for it.
typedef struct kvloft_media {
  struct kvloft_digest digest;
  uint64_t position;
  uint64_t n_tokens;
} kvloft_media;

// What one request adds to the identity. Requests share state only where their scopes are equal.
typedef struct kvloft_scope {
  uint32_t struct_size;
  // Must be 0.
  uint32_t flags;
  // The tenant's secret or id. Empty is the same as none.
  const void *salt;
  size_t salt_size;
  // In the order in which the engine applies them.
  const struct kvloft_adapter *adapters;
  size_t n_adapters;
  // In any order. Each changes the keys from the first block that it touches.
  const struct kvloft_media *media;
  size_t n_media;
  // What routers call the adapters, in UTF-8, or NULL. It enters events, and never a key.
  const char *adapter_name;
} kvloft_scope;

// Names a block under one identity.
typedef struct kvloft_key {
  // A digest of the salt.
  uint8_t tenant[16];
  // A digest of the identity, the scope and every token up to the block's end.
  uint8_t block[16];
} kvloft_key;

// A chunk of prefill, or decoded tokens.
typedef struct kvloft_append_request {
  uint32_t struct_size;
  // Must be 0.
  uint32_t flags;
  const uint32_t *tokens;
  size_t n_tokens;
  // They lie within the new tokens. Positions count from the sequence's start.
  const struct kvloft_media *media;
  size_t n_media;
} kvloft_append_request;

// One batch of a sequence's tokens.
typedef struct kvloft_step {
  uint32_t struct_size;
  // `KVLOFT_STEP_BEGIN`, `_PREFILL` or `_DECODE`.
  uint32_t kind;
  // Every space must be valid up to here. State past it is dropped, by the rules of a trim.
  size_t first_token;
  // With 0, nothing was computed.
  size_t n_tokens;
  // `KVLOFT_STEP_CAPTURED` and `KVLOFT_STEP_TAINTED`.
  uint64_t flags;
} kvloft_step;

// How far one space of a sequence has come.
typedef struct kvloft_space_state {
  uint32_t struct_size;
  // 1 if the valid state has passed through a lossy encoding, or was computed from such state.
  uint32_t tainted;
  // It rises with every change to the space.
  uint64_t generation;
  size_t valid_tokens;
  // Of those, how many are demoted.
  size_t demoted_tokens;
  // The greatest length at which a ring or recurrent space was captured, or 0.
  size_t last_boundary;
  // The next length at which to end a step and publish a checkpoint, or 0 for none: at the spaces'
  // interval, at the last block boundary before the last token, or where an acquire saw prompts branch.
  size_t next_checkpoint;
  // Of the valid tokens and the steps that computed them.
  struct kvloft_digest provenance;
} kvloft_space_state;

// What to look for, in `kvloft_cache_match` and `kvloft_cache_acquire`. Only `sequence` is required.
typedef struct kvloft_match_request {
  uint32_t struct_size;
  // When it passes, the match is as long as what has been found.
  uint32_t timeout_ms;
  const struct kvloft_sequence *sequence;
  // The shard that an acquire pins. A block counts only when all its shards are there.
  uint32_t shard;
  // A `KVLOFT_ACCEPT_*`.
  uint32_t accept;
  // The caller has the paged spaces of these leading tokens already, so the match goes on from there. It
  // is for a rank, whose leader has the resident pages.
  size_t known_tokens;
  // Unless 0, the match is no longer than this. A rank passes its leader's length.
  size_t max_tokens;
  // The lease's time to live. The default is the cache's.
  uint32_t ttl_ms;
  // With `media`, an encoder space.
  uint32_t space;
  // For `KVLOFT_ACCEPT_EXACT`.
  size_t step_tokens;
  // Unless NULL, it looks for this medium's encoder output in place of tokens. A hit is
  // `KVLOFT_STOP_COMPLETE`, and its lease has one part.
  const struct kvloft_digest *media;
} kvloft_match_request;

// A pinned match. It is never 0 and never reused, so a stale one is a harmless `KVLOFT_ERROR_STALE`. One
// that lies unused for its time to live expires, which unpins its blocks and leaves them cached.
typedef uint64_t kvloft_lease;

// The longest prefix that can be resumed, and the lease that pins it.
typedef struct kvloft_match_result {
  uint32_t struct_size;
  // Why it is no longer: a `KVLOFT_STOP_*`.
  uint32_t stop;
  // Whole blocks, and at least one token short of the sequence, since state holds no logits.
  size_t n_tokens;
  // From an acquire that found something, and otherwise 0.
  kvloft_lease lease;
  // The lease's parts in the store, by space and then by block: all that is needed and not resident.
  size_t n_parts;
  // The leading tokens whose paged KV is resident or known.
  size_t resident_tokens;
  // How far the paged spaces alone would have gone, which is where to capture next.
  size_t paged_tokens;
  // For each tier, fastest first, how far the match goes with that tier and the faster ones.
  size_t tier_tokens[KVLOFT_MAX_TIERS];
} kvloft_match_result;

// A sequence whose state `kvloft_cache_adopt` is to lease.
typedef struct kvloft_adopt_request {
  uint32_t struct_size;
  // The lease's time to live. The default is the cache's.
  uint32_t ttl_ms;
  // Every space must be valid to the same length, with nothing demoted.
  const struct kvloft_sequence *sequence;
  // For a cache with resident pages: those that hold the state and are not published, and the space of
  // each. There may be none.
  const uint32_t *pages;
  const uint32_t *page_spaces;
  size_t n_pages;
} kvloft_adopt_request;

// A lease's parts in one space.
typedef struct kvloft_parts {
  uint32_t struct_size;
  uint32_t n_parts;
  size_t first_part;
  // The first part's block. The others follow it.
  size_t first_block;
} kvloft_parts;

// What to publish in one space: a block, checkpoint or encoder output as bytes for the store, or a run of
// blocks as resident pages.
typedef struct kvloft_publish_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  // The sequence and the block give the key, the provenance and the taint. A checkpoint lies at the end
  // of its block.
  const struct kvloft_sequence *sequence;
  size_t block;
  uint32_t space;
  uint32_t shard;
  // Must be 0.
  uint32_t flags;
  // -128 to 127. Lower priorities are evicted first.
  int32_t priority;
  const void *data;
  uint64_t size;
  // In place of `data` and `size`.
  const struct kvloft_segment *segments;
  size_t n_segments;
  // In place of any bytes: asks for a reservation of this size.
  uint64_t reserve_size;
  // In place of any bytes: `pages[i]` holds block `block + i`, and every write to it has finished.
  const uint32_t *pages;
  size_t n_pages;
  // The engine's own mask for the pages, by which an eviction can choose. The default is 1. A duplicate
  // gains these classes, and at least this priority.
  uint64_t classes;
  // Room for `n_pages`, and may be `pages`: gets the page to use for each block from now on, which for a
  // duplicate is the resident one. It may be NULL.
  uint32_t *out_pages;
  // Room for `n_pages`: gets the pages that the engine must free. Its own copies of the duplicates come
  // first, and then the pages that were displaced.
  uint32_t *out_freed;
  // In place of a block, for an encoder space: the digest of the medium whose output the bytes are.
  const struct kvloft_digest *media;
} kvloft_publish_request;

typedef struct kvloft_publish_result {
  uint32_t struct_size;
  // A `KVLOFT_PUBLISH_*`, or 0 if the call failed.
  uint32_t outcome;
  // The caller's to end, when the outcome is reserved.
  struct kvloft_reservation *reservation;
  // Of pages, the last ones were refused and stay the engine's. In a paged space the duplicates come
  // first. The outcome is refused if any was, and else stored if any was.
  size_t n_duplicate;
  size_t n_stored;
  size_t n_refused;
  // How many pages `out_freed` has, and how many of them were displaced.
  size_t n_freed;
  size_t n_displaced;
} kvloft_publish_result;

// What to evict: a key, or else resident pages up to a target.
typedef struct kvloft_evict_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  // From `kvloft_sequence_key`, or NULL.
  const struct kvloft_key *key;
  // Whose resident pages are wanted, counted and returned.
  uint32_t space;
  // `KVLOFT_EVICT_DRY_RUN` or `KVLOFT_EVICT_ALL_OR_NOTHING`. They concern resident pages, and a dry run
  // does not ask the store.
  uint32_t flags;
  // How much to free. It is rounded up to whole blocks, and with several spaces to whole entries.
  uint64_t target_bytes;
  // Unless 0, no more than this is freed.
  uint64_t max_bytes;
  // Unless 0, only blocks that have one of these classes are taken.
  uint64_t classes;
  // This much of those classes stays resident.
  uint64_t protected_bytes;
  // Gets the pages that are the engine's again. No more are freed than it has room for. A dry run may
  // leave it NULL.
  uint32_t *out_pages;
  size_t capacity;
} kvloft_evict_request;

typedef struct kvloft_evict_result {
  uint32_t struct_size;
  // A `KVLOFT_EVICT_DONE`, `_MISSING`, `_PINNED` or `_SHORT`, or 0 if the call failed.
  uint32_t outcome;
  // What was freed, or what could be if a flag held the eviction back.
  uint64_t objects;
  uint64_t bytes;
  // How many pages `out_pages` has.
  size_t n_pages;
} kvloft_evict_result;

// `count` places, `stride` bytes apart.
typedef struct kvloft_axis {
  uint64_t count;
  uint64_t stride;
} kvloft_axis;

// One layer's share of every page, or a part of it such as its keys. A run lies at
// `offset + page * page_stride + i0 * axes[0].stride + i1 * axes[1].stride + ...` in the region.
//
// A block is stored as its planes in order, and a plane as its runs in the order of its axes, the last
// fastest. Strides play no part, so a block loads into any pool that lists the same elements in the same
// order. Name that order in the cache's identity.
typedef struct kvloft_plane {
  // From `kvloft_store_register`.
  uint64_t region;
  uint64_t offset;
  uint64_t page_stride;
  uint64_t run_bytes;
  struct kvloft_axis axes[KVLOFT_MAX_AXES];
  size_t n_axes;
  // Planes come in the order of their layers, from 0 and with no gap.
  uint32_t layer;
  // A `KVLOFT_ELEMENT_*`. The address, the strides and the run must be multiples of its size.
  uint32_t element;
} kvloft_plane;

// Where a tensor starts.
typedef struct kvloft_tensor {
  uint64_t region;
  uint64_t offset;
} kvloft_tensor;

// A pool whose layers are all alike. A part is a layer's keys or values, or with MLA its one latent.
// Every order stores a block as [layer][part].
typedef struct kvloft_shape {
  uint32_t struct_size;
  // A `KVLOFT_ORDER_*`.
  uint32_t order;
  const struct kvloft_tensor *tensors;
  size_t n_tensors;
  uint32_t n_pages;
  uint32_t n_layers;
  // 2 for keys and values, and 1 for MLA.
  uint32_t n_parts;
  // A `KVLOFT_ELEMENT_*`.
  uint32_t element;
  // One part of one layer of one page.
  uint64_t part_bytes;
  // 0, or a power of two: tensors start on a multiple of it, and the step between pages is padded to one.
  uint64_t alignment;
} kvloft_shape;

// Bytes of a view that lie side by side.
typedef struct kvloft_span {
  // A `KVLOFT_MEMORY_*`.
  uint32_t memory_type;
  // The CUDA device's ordinal, the descriptor that a file was registered with, or 0.
  uint32_t device_id;
  // A host or device address. NULL for a file, so that an offset is never taken for a pointer.
  void *data;
  // From the start of the file, or `KVLOFT_NOT_A_FILE`.
  uint64_t file_offset;
  uint64_t size;
} kvloft_span;

// Laid out as NIXL's `nixlBasicDesc`. The memory type belongs to the list, so each call here takes a
// `KVLOFT_NIXL_*` and lists only that type. Each writes the first `capacity` descriptors, and `*out_count`
// says how many there are in all.
typedef struct kvloft_nixl_descriptor {
  // An address, or in a `KVLOFT_NIXL_FILE` list an offset.
  size_t addr;
  size_t len;
  // The CUDA device's ordinal, the descriptor that a file was registered with, or 0.
  uint64_t dev_id;
} kvloft_nixl_descriptor;

// Pages whose blocks `kvloft_cache_save` is to store.
typedef struct kvloft_save_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_pool *pool;
  // `pages[i]` holds block `first_block + i` of the sequence.
  const uint32_t *pages;
  size_t n_pages;
  const struct kvloft_sequence *sequence;
  size_t first_block;
  uint32_t space;
  // The tensor-parallel rank. MLA ranks hold the same bytes, so they open the cache with one shard.
  uint32_t shard;
  // Must be 0.
  uint32_t flags;
  // -128 to 127. Lower priorities are evicted first.
  int32_t priority;
  // A `CUevent` or `cudaEvent_t` that was recorded after the last write to the pages, or NULL if that
  // write has finished. Do not record it again or destroy it until the work has retired.
  void *after_event;
} kvloft_save_request;

// How much of a save or a load succeeded. It is filled in whatever the status.
typedef struct kvloft_transfer_result {
  uint32_t struct_size;
  // The leading pages whose blocks are in the store, or have been loaded and verified.
  uint32_t n_good;
  // How many of those were copied. A save skips the blocks that are there already.
  uint32_t n_copied;
} kvloft_transfer_result;

// Pages that `kvloft_cache_load` is to fill from a lease.
typedef struct kvloft_load_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_pool *pool;
  // `pages[i]` gets part `first_part + i` of the lease.
  const uint32_t *pages;
  size_t n_pages;
  kvloft_lease lease;
  // Skips the blocks that the engine has already, and the spaces before the pool's.
  size_t first_part;
  // As for a save: an event after the engine's last use of the pages, or NULL if that has finished.
  void *after_event;
} kvloft_load_request;

// `from_pages[i]` is copied to `to_pages[i]`.
typedef struct kvloft_copy_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_pool *from;
  const uint32_t *from_pages;
  // It may be `from`. Its pages must be of the same size, and must not lie over the source's.
  const struct kvloft_pool *to;
  const uint32_t *to_pages;
  size_t n_pages;
  // As for a save, after the engine's last use of all the pages.
  void *after_event;
} kvloft_copy_request;

// One space of a sequence, where the engine keeps its state, and where the export goes.
typedef struct kvloft_export_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_sequence *sequence;
  // A `KVLOFT_EXPORT_*`.
  uint32_t action;
  // A `KVLOFT_ENCODING_*`.
  uint32_t encoding;
  uint32_t space;
  // The tensor-parallel rank.
  uint32_t shard;
  // The range, in tokens. If both are 0, it is all that the space needs in order to go on.
  size_t first_token;
  size_t end_token;
  // For a paged space, a page for each block that the range touches, in order. Sizing reads only their
  // count.
  const struct kvloft_pool *pool;
  const uint32_t *pages;
  size_t n_pages;
  // In place of a pool: the state as opaque bytes. Sizing reads only their size.
  const void *state;
  size_t state_size;
  // From `kvloft_export_size`, which ignores this field and those below.
  uint64_t generation;
  void *buffer;
  size_t buffer_size;
  // As for a save: an event after the engine's last write to the pages, or NULL if that has finished.
  void *after_event;
} kvloft_export_request;

// What an export holds, or would hold.
typedef struct kvloft_export_info {
  uint32_t struct_size;
  // A `KVLOFT_ENCODING_*`.
  uint32_t encoding;
  // Of the whole export.
  uint64_t size;
  // Of the space, when it was sized. An export does not record it, so `kvloft_export_describe` gives 0.
  uint64_t generation;
  uint32_t space;
  uint32_t shard;
  size_t first_token;
  size_t end_token;
  // What an import writes: so many bytes, in so many pages. Opaque bytes count as one page.
  uint64_t state_size;
  size_t n_pages;
  // Of the state up to `end_token`. A lossless export has the one that the sequence had at that length.
  struct kvloft_digest provenance;
  // 1 if importing it taints the sequence.
  uint32_t tainted;
  // The space's `KVLOFT_SPACE_*`.
  uint32_t kind;
} kvloft_export_info;

// One space of a sequence, an export of it, and where the engine wants its state.
typedef struct kvloft_import_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_sequence *sequence;
  // A `KVLOFT_IMPORT_*`.
  uint32_t action;
  // Must be 0.
  uint32_t flags;
  uint32_t space;
  uint32_t shard;
  // The range, in tokens, which must be the export's. If both are 0, it is taken from the export.
  size_t first_token;
  size_t end_token;
  // As many pages as were exported, of any pool that lists the same elements in the same order.
  const struct kvloft_pool *pool;
  const uint32_t *pages;
  size_t n_pages;
  // In place of a pool, for a lossless export: room for exactly its state.
  void *state;
  size_t state_size;
  // The export. Bytes after its end are ignored.
  const void *buffer;
  size_t buffer_size;
  // As for a load: an event after the engine's last use of the pages, or NULL if that has finished.
  void *after_event;
} kvloft_import_request;

// Free pages that `kvloft_cache_fetch` is to fill from a lease, and keep.
typedef struct kvloft_fetch_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  kvloft_lease lease;
  // Free pages of the space's pool, one for each of the lease's leading parts in that space.
  const uint32_t *pages;
  size_t n_pages;
  // Room for `n_pages`: gets the pages that the engine must free, as for a publish.
  uint32_t *out_freed;
  // As for a publish.
  uint64_t classes;
  int32_t priority;
  // Fetch the first paged space before the others.
  uint32_t space;
  // As for a load.
  void *after_event;
} kvloft_fetch_request;

// What a cache holds, over all spaces. A page that several sequences or leases share counts once.
typedef struct kvloft_cache_usage {
  uint32_t struct_size;
  uint32_t live_leases;
  uint64_t expired_leases;
  // Of all the pages that are the cache's.
  uint64_t resident_bytes;
  // Of those, what sequences and leases hold.
  uint64_t pinned_bytes;
  // What counts against the leases' budget: their resident pages, and their parts in the store.
  uint64_t leased_bytes;
  // Of the resident bytes, what no match finds any more, and no eviction has yet returned.
  uint64_t purged_bytes;
} kvloft_cache_usage;

// Says that an image or another object touches a block.
typedef struct kvloft_block_media {
  // Counted from the first block of the tokens.
  uint64_t block;
  // From `kvloft_routing_media_hash`.
  uint64_t hash;
} kvloft_block_media;

// A prompt, or part of one: either tokens or the routing hashes of its blocks.
typedef struct kvloft_prompt {
  uint32_t struct_size;
  // `KVLOFT_PROMPT_*`.
  uint32_t flags;
  const uint32_t *tokens;
  size_t n_tokens;
  // Ready hashes, in place of all the other fields.
  const uint64_t *hashes;
  size_t n_hashes;
  // The adapter's name, or NULL.
  const char *lora;
  // The cache salt, or NULL.
  const char *salt;
  // In block order.
  const struct kvloft_block_media *media;
  size_t n_media;
} kvloft_prompt;

// A change to the resident blocks, in the form that the index takes.
typedef struct kvloft_event {
  uint32_t struct_size;
  // A `KVLOFT_EVENT_*`.
  uint32_t kind;
  // NULL where stored blocks start a prompt.
  const uint64_t *parent;
  const uint64_t *ids;
  size_t n_ids;
  // The routing hashes of stored blocks.
  const struct kvloft_prompt *blocks;
} kvloft_event;

// Takes an event, which lasts for the call. It runs on the calling thread and must not throw.
typedef void (*kvloft_event_fn)(void *user, const struct kvloft_event *event);

// Takes a whole message, whose bytes last for the call. It runs on the calling thread and must not throw.
typedef void (*kvloft_bytes_fn)(void *user, const uint8_t *bytes, size_t size);

typedef struct kvloft_filter_options {
  uint32_t struct_size;
  // How many fingerprints an insert may move before it gives up: at most 4096, and 0 means 500.
  uint32_t max_kicks;
  // How many distinct blocks it must have room for. Required; it never grows.
  uint64_t blocks;
  // Its replicas need the same. 0 means Dynamo's.
  uint64_t seed;
} kvloft_filter_options;

// How much of a prompt each of a replica's lanes has.
typedef struct kvloft_lane_matches {
  uint32_t struct_size;
  // A bit for each lane that is online.
  uint32_t online;
  // Leading blocks that each lane has; 0 where it is offline.
  uint32_t blocks[KVLOFT_REPLICA_LANES];
} kvloft_lane_matches;

typedef struct kvloft_index_options {
  uint32_t struct_size;
  // The engines' block size. Required.
  uint32_t block_tokens;
  // An insert that could take the index past this is refused. 0 means 4 GiB.
  uint64_t max_bytes;
  // NULL, or a filter to keep up to date with the workers' device blocks. It may be closed first.
  const struct kvloft_filter *filter;
  // NULL, or bytes from `kvloft_index_dump` to start with.
  const uint8_t *dump;
  size_t dump_size;
  // `KVLOFT_INDEX_COUNT_COPIES` or 0.
  uint32_t flags;
  uint32_t reserved;
} kvloft_index_options;

// One engine process, or one data-parallel rank of it. Any numbers will do.
typedef struct kvloft_worker {
  uint64_t id;
  uint32_t rank;
} kvloft_worker;

// What `kvloft_index_apply` made of a batch.
typedef struct kvloft_batch_report {
  uint32_t struct_size;
  // `KVLOFT_OUTCOME_*`.
  uint32_t outcome;
  // The number of the batch that this worker should send next.
  uint64_t next_sequence;
  // The batch's own rank if it names one, or else the caller's.
  uint32_t rank;
  uint32_t applied_events;
  // Of an unknown kind, or about other cache groups or shared storage.
  uint32_t skipped_events;
  uint32_t rejected_events;
  // Names the first rejected event and its fault; otherwise "".
  char first_rejection[160];
} kvloft_batch_report;

// How many leading blocks of a prompt one worker holds. Each count includes the one before it.
typedef struct kvloft_overlap {
  uint64_t worker_id;
  uint32_t rank;
  // On its device.
  uint32_t device_blocks;
  // On its device or in host memory.
  uint32_t host_blocks;
  // On any of its tiers.
  uint32_t disk_blocks;
} kvloft_overlap;

typedef struct kvloft_index_stats {
  uint32_t struct_size;
  // These five are one worker's, if one was named.
  uint32_t workers;
  uint64_t device_blocks;
  uint64_t host_blocks;
  uint64_t disk_blocks;
  // 0 unless a worker was named.
  uint64_t next_sequence;
  // The memory that counts towards `max_bytes`.
  uint64_t bytes;
  // Device blocks that the filter has no room for at present.
  uint64_t filter_omitted_blocks;
  // Rejected events and inserts, by cause, since the index was opened.
  uint64_t malformed_events;
  uint64_t own_parent_events;
  uint64_t unknown_parent_events;
  uint64_t misfit_events;
  uint64_t over_limit_events;
  uint64_t skipped_events;
  // Ids that were removed and not held.
  uint64_t unknown_removals;
  uint64_t unreadable_batches;
  uint64_t repeated_batches;
  uint64_t gaps;
} kvloft_index_stats;

// A worker that could take a request, and its load as the caller sees it.
typedef struct kvloft_candidate {
  uint64_t worker_id;
  uint32_t rank;
  // Requests that it is running.
  uint32_t requests;
  // Prompt tokens that it has still to prefill.
  uint64_t prefill_tokens;
  // Blocks that its running requests occupy.
  uint64_t decode_blocks;
} kvloft_candidate;

// The weights of the cost function, which `docs/routing.md` gives. 0 means the default, which is 0
// unless the field says otherwise.
typedef struct kvloft_selection {
  uint32_t struct_size;
  // Leading blocks of the prompt in a store that every worker can read.
  uint32_t shared_blocks;
  // Decides ties and samples. One seed gives one choice, so pass a new one with each request.
  uint64_t seed;
  // At 0 the lowest cost wins.
  double temperature;
  // 1 by default.
  double device_credit;
  // 0.75 by default.
  double host_credit;
  // 0.25 by default.
  double disk_credit;
  double shared_credit;
  double credit_decay;
  // 1 by default.
  double prefill_weight;
  double request_weight;
} kvloft_selection;

// The candidate that was chosen for a request.
typedef struct kvloft_choice {
  uint32_t struct_size;
  // Its position among the candidates.
  uint32_t candidate;
  // In blocks.
  double cost;
  // The worker, and what it holds.
  struct kvloft_overlap overlap;
} kvloft_choice;

typedef struct kvloft_label {
  const char *name;
  // UTF-8, with nothing escaped.
  const char *value;
} kvloft_label;

typedef struct kvloft_bucket {
  double bound_seconds;
  // Of all the times up to the bound.
  uint64_t count;
} kvloft_bucket;

// One series of a metric. `docs/operating.md` lists the metrics.
typedef struct kvloft_metric {
  uint32_t struct_size;
  // A `KVLOFT_METRIC_*`.
  uint32_t kind;
  const char *name;
  const char *help;
  const struct kvloft_label *labels;
  size_t n_labels;
  // Of a histogram, how many times it took in.
  uint64_t value;
  // The rest is a histogram's.
  double sum_seconds;
  const struct kvloft_bucket *buckets;
  size_t n_buckets;
} kvloft_metric;

// Takes a series, which lasts for the call. It runs on the calling thread and must not throw.
typedef void (*kvloft_metric_fn)(void *user, const struct kvloft_metric *metric);

typedef struct kvloft_records_options {
  uint32_t struct_size;
  // A `KVLOFT_RECORDS_*`.
  uint32_t level;
  // Names the session. It may be NULL.
  const char *label;
  // Past this, the file's oldest records go. The default is 256 MiB.
  uint64_t max_bytes;
} kvloft_records_options;

// One process's run.
typedef struct kvloft_session {
  uint32_t struct_size;
  uint32_t pid;
  // A later session has a higher one. It is never 0.
  uint64_t id;
  // Since 1970.
  uint64_t start_us;
  // kvloft's.
  const char *version;
  const char *label;
  // The operating system, processor, kernel and host name.
  const char *system;
  // "basic" or "full".
  const char *level;
} kvloft_session;

// Takes a session, which lasts for the call, and returns 0 for the next. It must not throw.
typedef int32_t (*kvloft_session_fn)(void *user, const struct kvloft_session *session);

// One entry of the flight recorder.
typedef struct kvloft_record {
  uint32_t struct_size;
  uint32_t reserved;
  uint64_t session;
  // Counts the session's records of every kind from 0. A dropped one leaves a gap.
  uint64_t sequence;
  // Since the session's start, by the monotonic clock.
  uint64_t time_ns;
  const char *kind;
  // CBOR. `docs/formats.md` has each kind's fields.
  const uint8_t *body;
  size_t body_size;
} kvloft_record;

// Takes a record, which lasts for the call, and returns 0 for the next. It must not throw.
typedef int32_t (*kvloft_record_fn)(void *user, const struct kvloft_record *record);

// ---- Status codes
#define KVLOFT_OK 0

// An argument, URL or input is malformed. Nothing was changed.
#define KVLOFT_ERROR_INVALID 1

// Input is past a stated limit.
#define KVLOFT_ERROR_LIMIT 2

// This version cannot do what was asked.
#define KVLOFT_ERROR_UNSUPPORTED 3

// Something is in use. Trying again later may work.
#define KVLOFT_ERROR_BUSY 4

// The deadline passed.
#define KVLOFT_ERROR_TIMEOUT 5

// The caller cancelled the operation.
#define KVLOFT_ERROR_CANCELLED 6

// The operating system refused or failed.
#define KVLOFT_ERROR_IO 7

// The file system or memory is full.
#define KVLOFT_ERROR_NO_SPACE 8

// Stored bytes failed their check.
#define KVLOFT_ERROR_DAMAGED 9

// Stored data has another format version, or other settings than were asked for. It was left untouched.
#define KVLOFT_ERROR_MISMATCH 10

// The id was released already, or the handle was inherited through fork.
#define KVLOFT_ERROR_STALE 11

// A fault in kvloft itself.
#define KVLOFT_ERROR_INTERNAL 12

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The message of the calling thread's last failed call, or "". Never NULL.
//
// Threads: any. The text is kvloft's, and lasts until the same thread's next failed call.
const char *kvloft_last_error(void);

// The library's version, such as "0.1.0".
//
// Threads: any. The text is static.
const char *kvloft_version(void);

// Sends log lines up to `max_level` (a `KVLOFT_LOG_*`) to `callback`. NULL, the default, is silence.
//
// Threads: any. Borrows `user` until the next call of this function returns.
kvloft_status kvloft_set_log(kvloft_log_fn callback, void *user, uint32_t max_level);

// Waits until the operation has retired or `wait_ms` has passed, and fills in `out_state`. A wait of 0
// polls. It fails only for a bad argument: the work's own status is in the state.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_op_wait(const struct kvloft_op *op, uint32_t wait_ms, struct kvloft_op_state *out_state);

// As `kvloft_op_wait`, but only until the operation is done, which its timeout bounds. A batch that works
// in place on Mooncake may retire a minute later, and only the memory of its items is in use till then.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_op_wait_done(const struct kvloft_op *op,
                                  uint32_t wait_ms,
                                  struct kvloft_op_state *out_state);

// Asks the operation to stop, and returns at once. Its memory is in use until it has retired.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_op_cancel(const struct kvloft_op *op);

// Frees an operation that has retired. One that has not is `KVLOFT_ERROR_BUSY` and stays valid, so that
// the caller never loses track of its memory.
//
// Threads: any, as the handle's only user. Takes `op` if it succeeds.
kvloft_status kvloft_op_free(struct kvloft_op *op);

// Opens the store at `url`: tiers joined by ";", fastest first, each a directory, mooncake://HOST:PORT or
// redis://HOST:PORT with options, such as "/dev/shm/kv?size=8GiB". "" is the user's cache directory.
// A server that is down is an error only if every tier is. `options` may be NULL.
//
// Threads: any. Keeps no pointer. End `*out_store` with `kvloft_store_close`.
kvloft_status kvloft_store_connect(const char *url,
                                   const struct kvloft_store_options *options,
                                   struct kvloft_store **out_store);

// Waits for operations to retire and for writes behind, and frees the handle. At the timeout,
// `KVLOFT_ERROR_BUSY` says that some operation still uses its memory, and `KVLOFT_ERROR_TIMEOUT` that none
// does but writes were left. Caches, borrows, reservations and operations stay valid, and keep the store
// open.
//
// Threads: any, as the handle's only user. Takes `store`, whatever the status.
kvloft_status kvloft_store_close(struct kvloft_store *store, uint32_t timeout_ms);

// Waits for the writes that were submitted, or went behind to slower tiers, before this call. Those that
// were dropped are counted in each tier's stats.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_store_flush(const struct kvloft_store *store, uint32_t timeout_ms);

// An eventfd for the engine's event loop. It becomes readable whenever one of the store's operations is
// done or retires: read 8 bytes from it, then poll the operations. Ask for it before submitting.
//
// Threads: any. The descriptor is the store's, and is closed with it.
kvloft_status kvloft_store_event_fd(const struct kvloft_store *store, int *out_fd);

// Says which names are there, with their sizes and metadata. It reads no payload, and is no promise
// that a later get will hit.
//
// Threads: any. Borrows the items until it returns, or until `*out_op` has retired.
kvloft_status kvloft_store_batch_exists(const struct kvloft_store *store,
                                        struct kvloft_item *items,
                                        size_t n_items,
                                        size_t stride,
                                        uint32_t timeout_ms,
                                        struct kvloft_op **out_op);

// Reads and verifies objects, each into memory of exactly its size. A miss leaves the memory untouched
// or zeroed. The status is an error only if some item's outcome is `KVLOFT_ITEM_FAILED`, as for a name that
// only a tier which is down could have.
//
// Threads: any. Borrows the items and their memory until it returns, or until `*out_op` has retired.
kvloft_status kvloft_store_batch_get(const struct kvloft_store *store,
                                     struct kvloft_item *items,
                                     size_t n_items,
                                     size_t stride,
                                     uint32_t timeout_ms,
                                     struct kvloft_op **out_op);

// Stores objects in order, evicting to make room. A put never replaces: the first writer of a name wins.
// A stack does not ask its servers first, so give a name the same bytes every time.
// The status is an error only if some item's outcome is `KVLOFT_ITEM_FAILED`.
//
// Threads: any. Borrows the items and their memory until it returns, or until `*out_op` has retired.
kvloft_status kvloft_store_batch_put(const struct kvloft_store *store,
                                     struct kvloft_item *items,
                                     size_t n_items,
                                     size_t stride,
                                     uint32_t timeout_ms,
                                     struct kvloft_op **out_op);

// Removes objects for good, slowest tier first, and gives the most that one tier held; `out_count` may be
// NULL. It fails, naming the tier, if one cannot be reached. What is borrowed stays readable for its
// borrower. The bytes are not overwritten until their room is used again. It also takes the resident
// blocks of the caches that were opened on this handle, as `kvloft_cache_purge` does.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_store_purge(const struct kvloft_store *store,
                                 const struct kvloft_purge_request *request,
                                 uint64_t *out_count);

// Reports on a tier, counted from 0. For a directory it reads the whole table, and no payload.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_store_stats(const struct kvloft_store *store,
                                 uint32_t tier,
                                 uint32_t timeout_ms,
                                 struct kvloft_stats *out_stats);

// Registers memory, so that segments and planes can name it and have their bounds checked. The id is
// never 0.
//
// Threads: any. Borrows the memory, and its CUDA context, until it is unregistered, or until the store has
// closed and its pools have ended.
kvloft_status kvloft_store_register(const struct kvloft_store *store,
                                    const struct kvloft_region *region,
                                    uint64_t *out_id);

// Forgets a region. That is `KVLOFT_ERROR_BUSY` while a pool lies over it, or an operation that names it has
// not retired.
//
// Threads: any. Once it succeeds, the memory is the caller's alone.
kvloft_status kvloft_store_unregister(const struct kvloft_store *store, uint64_t region);

// Sets aside `item->size` bytes for the item, to be written in place. `*out_reservation` is NULL when there
// is nothing to write: the outcome is then done (the name is there already), no room or write limit.
//
// Threads: any. Keeps no pointer. End the reservation with `kvloft_reservation_commit` or `_abort`.
kvloft_status kvloft_store_reserve(const struct kvloft_store *store,
                                   struct kvloft_item *item,
                                   size_t item_size,
                                   uint32_t timeout_ms,
                                   struct kvloft_reservation **out_reservation);

// The reserved bytes, as one range. They start out as whatever was there before, so write all of them.
//
// Threads: any, as the handle's only user. The bytes last until the reservation ends.
kvloft_status kvloft_reservation_bytes(struct kvloft_reservation *reservation,
                                       void **out_data,
                                       size_t *out_size);

// Checksums the bytes and makes the object visible. The outcome is done, or missing if a purge took the
// name meanwhile, or no room if a server refused it; `out_outcome` may be NULL.
//
// Threads: any, as the handle's only user. Takes `reservation`, whatever the status.
kvloft_status kvloft_reservation_commit(struct kvloft_reservation *reservation,
                                        uint32_t timeout_ms,
                                        uint32_t *out_outcome);

// Ends a reservation with nothing stored, and gives its room back.
//
// Threads: any, as the handle's only user. Takes `reservation`.
kvloft_status kvloft_reservation_abort(struct kvloft_reservation *reservation);

// Verifies the item's object and lends it: in place on tmpfs, and otherwise in a private buffer.
// `*out_borrow` is NULL unless the outcome is done.
//
// Threads: any. Keeps no pointer. End the borrow with `kvloft_borrow_release`.
kvloft_status kvloft_store_borrow(const struct kvloft_store *store,
                                  struct kvloft_item *item,
                                  size_t item_size,
                                  uint32_t timeout_ms,
                                  struct kvloft_borrow **out_borrow);

// The borrowed bytes, as one read-only range.
//
// Threads: any. The bytes last until the borrow is released.
kvloft_status kvloft_borrow_bytes(const struct kvloft_borrow *borrow,
                                  const void **out_data,
                                  size_t *out_size);

// Ends a borrow. `KVLOFT_ERROR_DAMAGED` says that damage to the store's table took its pin away
// meanwhile, so what was read from it must not be used.
//
// Threads: any, as the handle's only user. Takes `borrow`, whatever the status.
kvloft_status kvloft_borrow_release(struct kvloft_borrow *borrow);

// The digest of some bytes, such as an image or a control vector.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_digest_bytes(const void *data, size_t size, struct kvloft_digest *out_digest);

// The digest of a file's contents. A `store`, which may be NULL, remembers it until the file changes, so
// that a restart does not read the file again. A timeout of 0 is an hour here.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_digest_file(const struct kvloft_store *store,
                                 const char *path,
                                 uint32_t timeout_ms,
                                 struct kvloft_digest *out_digest);

// As `kvloft_digest_file`, for the program or shared library that is loaded at `address`. One whose file
// was replaced after it was loaded is `KVLOFT_ERROR_MISMATCH`.
//
// Threads: any. Keeps no pointer, and does not read through `address`.
kvloft_status kvloft_digest_loaded_binary(const struct kvloft_store *store,
                                          const void *address,
                                          uint32_t timeout_ms,
                                          struct kvloft_digest *out_digest);

// Opens a cache. The identity, in any order, must name all that decides the state's bytes: a digest of the
// weights, the engine's build, KV types, RoPE, pipeline stage. It is the only guard against a wrong model.
//
// Threads: any. Keeps the store and the pool alive, and no pointer. End `*out_cache` with
// `kvloft_cache_close`.
kvloft_status kvloft_cache_open(const struct kvloft_field *identity,
                                size_t n_fields,
                                const struct kvloft_cache_options *options,
                                struct kvloft_cache **out_cache);

// Frees the handle, and releases the cache's leases once its operations have retired.
//
// Threads: any, as the handle's only user. Takes `cache`.
kvloft_status kvloft_cache_close(struct kvloft_cache *cache);

// Writes the identity's digest, 16 bytes, as object names spell it and `kvloft_store_purge` takes it.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_cache_identity(const struct kvloft_cache *cache, uint8_t *out_identity);

// Makes a sequence of `tokens`. `scope` may be NULL. Keys are derived when they are first needed.
//
// Threads: any. Keeps no pointer. End `*out_sequence` with `kvloft_sequence_free`.
kvloft_status kvloft_sequence_new(const struct kvloft_cache *cache,
                                  const uint32_t *tokens,
                                  size_t n_tokens,
                                  const struct kvloft_scope *scope,
                                  struct kvloft_sequence **out_sequence);

// The key of a whole block. Blocks count from 0.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_sequence_key(const struct kvloft_sequence *sequence,
                                  size_t block,
                                  struct kvloft_key *out_key);

// Adds tokens at the end. Operations in flight keep the tokens that they began with.
//
// Threads: any, as the handle's only user. Keeps no pointer.
kvloft_status kvloft_sequence_append(struct kvloft_sequence *sequence,
                                     const struct kvloft_append_request *request);

// Notes a step that the engine has computed, which lengthens every space and enters the provenance. An
// engine need not call this. Once it has, a publish of state that no step made is refused.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_sequence_advance(const struct kvloft_sequence *sequence, const struct kvloft_step *step);

// Says how far a space is valid, and where its next checkpoint belongs.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_sequence_state(const struct kvloft_sequence *sequence,
                                    uint32_t space,
                                    struct kvloft_space_state *out_state);

// Makes a sequence with the same tokens and state, which holds the same resident pages. Pages that were not
// published are the engine's to copy.
//
// Threads: any. Keeps no pointer. End `*out_fork` with `kvloft_sequence_free`.
kvloft_status kvloft_sequence_fork(const struct kvloft_sequence *sequence, struct kvloft_sequence **out_fork);

// Keeps the first `n_tokens`, and lets go of the resident pages of blocks that are no longer whole. To go
// on from the middle of a resident block, copy its page first. A ring or recurrent space goes back only to
// a length at which it was captured, a window only as far as its pages are held, and no trim cuts a demoted
// range in two.
//
// Threads: any, as the handle's only user. Keeps no pointer.
kvloft_status kvloft_sequence_trim(struct kvloft_sequence *sequence, size_t n_tokens);

// Lists a space's resident pages for the sequence's leading blocks. A window has them only for its last
// blocks, and a checkpoint is the page of the block that it ends. `*out_count` is the number of blocks, and
// the first `capacity` are written. They are the cache's: read them, and neither write nor free them.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_sequence_pages(const struct kvloft_sequence *sequence,
                                    uint32_t space,
                                    uint32_t *out_pages,
                                    size_t capacity,
                                    size_t *out_count);

// Frees a sequence, and unpins its resident pages, which stay cached. Its leases and transfers stay valid.
// While a snapshot, restore, demote or promote runs on it, it is `KVLOFT_ERROR_BUSY` and stays valid.
//
// Threads: any, as the handle's only user. Takes `sequence` if it succeeds.
kvloft_status kvloft_sequence_free(struct kvloft_sequence *sequence);

// The longest prefix that can be resumed. It is advice: it pins nothing and reads no payload.
//
// Threads: any. Borrows `out_result` until it returns, or until `*out_op` has retired.
kvloft_status kvloft_cache_match(const struct kvloft_cache *cache,
                                 const struct kvloft_match_request *request,
                                 struct kvloft_match_result *out_result,
                                 struct kvloft_op **out_op);

// Matches, and pins what it found in every space under a lease. Remote blocks are pulled into the first
// local tier, or into memory that leases share. If that would pass the leases' budget, it is
// `KVLOFT_ERROR_BUSY` and nothing is pinned.
//
// Threads: any. Borrows `out_result` until it returns, or until `*out_op` has retired. End the lease with
// `kvloft_lease_release`.
kvloft_status kvloft_cache_acquire(const struct kvloft_cache *cache,
                                   const struct kvloft_match_request *request,
                                   struct kvloft_match_result *out_result,
                                   struct kvloft_op **out_op);

// Leases the whole state of a sequence, such as one that was restored, with its partial last block. A
// sequence that begins with the same tokens and consumes the lease goes on from there, with its provenance
// and taint, and the pages are the engine's again. If the lease expires or is released, evictions return
// them.
//
// Threads: any. Keeps no pointer, so the sequence may be freed.
kvloft_status kvloft_cache_adopt(const struct kvloft_cache *cache,
                                 const struct kvloft_adopt_request *request,
                                 struct kvloft_match_result *out_result);

// Says which of a lease's parts are one space's. A lease of 0 has none.
//
// Threads: any. The lease stays the caller's.
kvloft_status kvloft_lease_parts(const struct kvloft_cache *cache,
                                 kvloft_lease lease,
                                 uint32_t space,
                                 struct kvloft_parts *out_parts);

// Verifies a part and lends it, while another thread verifies the next. `*out_borrow` is NULL if the part
// is damaged: resume before it.
//
// Threads: any. The borrow may outlive the lease; end it with `kvloft_borrow_release`.
kvloft_status kvloft_lease_borrow(const struct kvloft_cache *cache,
                                  kvloft_lease lease,
                                  size_t part,
                                  uint32_t timeout_ms,
                                  struct kvloft_borrow **out_borrow);

// Says that the engine refused a part's bytes. They are removed, so that the block can be published again.
//
// Threads: any. The lease stays the caller's.
kvloft_status kvloft_lease_reject(const struct kvloft_cache *cache, kvloft_lease lease, size_t part);

// Starts the lease's time to live again, as any use of it does. A `ttl_ms` of 0 is the one that it had.
//
// Threads: any. The lease stays the caller's.
kvloft_status kvloft_lease_renew(const struct kvloft_cache *cache, kvloft_lease lease, uint32_t ttl_ms);

// Says that a sequence which begins with the same tokens goes on from the lease. Every space is then valid
// to its length, with its provenance and taint. The sequence holds the lease's resident pages, fetched ones
// included, with no time limit. After a fetch that fell short, the length is that of the resident pages, and
// for a hybrid model it is `KVLOFT_ERROR_STALE`. A lease of 0 is no error.
//
// Threads: any. Ends `lease` if it succeeds. Keeps no pointer.
kvloft_status kvloft_lease_consume(const struct kvloft_cache *cache,
                                   kvloft_lease lease,
                                   const struct kvloft_sequence *sequence);

// Ends a lease, and unpins what no borrow holds. A lease of 0 is no error.
//
// Threads: any. Ends `lease`.
kvloft_status kvloft_lease_release(const struct kvloft_cache *cache, kvloft_lease lease);

// Stores one block, checkpoint or encoder output, unless it is there. Publish a chain's head first.
//
// With `pages`, it makes blocks resident, and displaces others of no higher priority if the cache is at its
// budget. The cache owns the pages that it stores, and the sequence holds every block that was not refused.
// That is done in the call, so `out_op` must be NULL.
//
// Threads: any. Borrows the bytes and `out_result` until it returns, or until `*out_op` has retired.
kvloft_status kvloft_cache_publish(const struct kvloft_cache *cache,
                                   const struct kvloft_publish_request *request,
                                   struct kvloft_publish_result *out_result,
                                   struct kvloft_op **out_op);

// Frees resident pages: purged ones first, whatever the target, and then by the policy, tails before heads.
// It takes nothing that is pinned or being copied. With write-back, it saves them before it returns. With
// several spaces an entry goes whole, and the other spaces' next evictions return their pages of it.
//
// With a key, it removes that block with all its variants, spaces and shards: from the resident pages with
// all the blocks behind it, and then from the store.
// The counts are the resident pages' if it was resident.
//
// Threads: any. Keeps no pointer. The pages in `out_pages` are the engine's.
kvloft_status kvloft_cache_evict(const struct kvloft_cache *cache,
                                 const struct kvloft_evict_request *request,
                                 struct kvloft_evict_result *out_result);

// Makes a pool of any layout, from at most 2,048 planes; `stride` is `sizeof(kvloft_plane)`. Planes may
// interleave. Overlap, overflow, misalignment and a plane outside its region are refused. Two pools may
// share memory, but a page of one is then not held against the other.
//
// Threads: any. Keeps the store open and the regions registered. End `*out_pool` with `kvloft_pool_free`.
kvloft_status kvloft_pool_new(const struct kvloft_store *store,
                              const struct kvloft_plane *planes,
                              size_t n_planes,
                              size_t stride,
                              uint32_t n_pages,
                              struct kvloft_pool **out_pool);

// `kvloft_pool_new` for the common layouts.
//
// Threads: any. Keeps the store open and the regions registered. End `*out_pool` with `kvloft_pool_free`.
kvloft_status kvloft_pool_from_shape(const struct kvloft_store *store,
                                     const struct kvloft_shape *shape,
                                     struct kvloft_pool **out_pool);

// Frees the handle. The pool ends when its views are released and its operations have retired. A pool
// over CUDA memory then frees pinned memory, for which the driver may wait until the device is idle.
//
// Threads: any, as the handle's only user. Takes `pool`.
kvloft_status kvloft_pool_free(struct kvloft_pool *pool);

// Holds all of the pages, or none with `KVLOFT_ERROR_BUSY`. `access` is a `KVLOFT_VIEW_*`.
//
// Threads: any. Keeps the pool, and no pointer. End `*out_view` with `kvloft_view_release`.
kvloft_status kvloft_pool_view(const struct kvloft_pool *pool,
                               const uint32_t *pages,
                               size_t n_pages,
                               uint32_t layer,
                               uint32_t access,
                               struct kvloft_view **out_view);

// Lists a view's bytes in stored order, page after page; a contiguous view has one span. It writes the
// first `capacity` spans, and `*out_count` says how many there are in all.
//
// Threads: any. The spans are good until the view is released.
kvloft_status kvloft_view_spans(const struct kvloft_view *view,
                                struct kvloft_span *out_spans,
                                size_t capacity,
                                size_t *out_count);

// Lets go of the view's pages. Whatever uses its spans or descriptors must have finished.
//
// Threads: any, as the handle's only user. Takes `view`.
kvloft_status kvloft_view_release(struct kvloft_view *view);

// The regions to register with NIXL. Every descriptor of the pool lies inside one of them.
//
// Threads: any. The descriptors are good for the life of the pool.
kvloft_status kvloft_nixl_regions(const struct kvloft_pool *pool,
                                  uint32_t nixl_type,
                                  struct kvloft_nixl_descriptor *out,
                                  size_t capacity,
                                  size_t *out_count);

// A view's spans as descriptors.
//
// Threads: any. Hold the view until NIXL's transfer has ended.
kvloft_status kvloft_nixl_descriptors(const struct kvloft_view *view,
                                      uint32_t nixl_type,
                                      struct kvloft_nixl_descriptor *out,
                                      size_t capacity,
                                      size_t *out_count);

// Two lists that copy one view into a writable one of any layout: `out_from[i]` goes to `out_to[i]`, and
// has the same length. Pools that mix memory types need a call for each pair of types; a pair that covers
// none of the views' bytes is an error.
//
// Threads: any, as the only user of `to`. Hold both views until NIXL's transfer has ended.
kvloft_status kvloft_nixl_pairs(const struct kvloft_view *from,
                                uint32_t from_type,
                                struct kvloft_view *to,
                                uint32_t to_type,
                                struct kvloft_nixl_descriptor *out_from,
                                struct kvloft_nixl_descriptor *out_to,
                                size_t capacity,
                                size_t *out_count);

// Stores the pages' blocks that are missing, heads first, and stops with no error when there is no room.
// A page that is held for writing is `KVLOFT_ERROR_BUSY`.
//
// Threads: any. Holds the pages for reading, and borrows `out_result` and the event, until it returns or
// until `*out_op` has retired. Keeps no other pointer.
kvloft_status kvloft_cache_save(const struct kvloft_cache *cache,
                                const struct kvloft_save_request *request,
                                struct kvloft_transfer_result *out_result,
                                struct kvloft_op **out_op);

// Reads and verifies blocks into pages. Any failure is a shorter prefix: only the first `n_good` pages may
// be used, and the others hold unspecified bytes. A damaged copy is dropped, and is no error. A page that
// anything holds is `KVLOFT_ERROR_BUSY`. With `out_layers`, which may be NULL, it goes layer by layer.
//
// A cache with resident pages lets one request load a missing prefix. Until that request has published it
// or has ended, another's load is `KVLOFT_ERROR_BUSY`, and after the publish `KVLOFT_ERROR_STALE`: acquire
// again, and the blocks are resident.
//
// Threads: any. Holds the pages for writing, and borrows `out_result` and the event, until it returns or
// until `*out_op` has retired. The lease may be released at once. End `*out_layers` with
// `kvloft_layers_free`.
kvloft_status kvloft_cache_load(const struct kvloft_cache *cache,
                                const struct kvloft_load_request *request,
                                struct kvloft_transfer_result *out_result,
                                struct kvloft_layers **out_layers,
                                struct kvloft_op **out_op);

// Sets `*out_ready` to 1 once a layer, and those before it, has arrived in every page, or to 0 when
// `wait_ms` has passed. A wait of 0 polls. The signal is provisional: see `kvloft_layers`.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_layers_wait(const struct kvloft_layers *layers,
                                 uint32_t layer,
                                 uint32_t wait_ms,
                                 uint32_t *out_ready);

// Makes later work in `stream`, a `CUstream` or `cudaStream_t`, wait on the device for a layer and those
// before it. That is possible once the layer's copies are enqueued. Until then `*out_ready` is 0 and the
// stream is untouched, so ask again. With a `wait_ms` of 0 the host never blocks. The signal is
// provisional: see `kvloft_layers`.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_layers_wait_stream(const struct kvloft_layers *layers,
                                        uint32_t layer,
                                        void *stream,
                                        uint32_t wait_ms,
                                        uint32_t *out_ready);

// Frees the signals. The load goes on, and streams that wait for it still do. Call this before the CUDA
// context ends.
//
// Threads: any, as the handle's only user. Takes `layers`.
kvloft_status kvloft_layers_free(struct kvloft_layers *layers);

// Copies pages between any two layouts and memory types. If it fails, the destination pages hold
// unspecified bytes.
//
// Threads: any. Holds the sources for reading and the destinations for writing, and borrows the event,
// until it returns or until `*out_op` has retired. Keeps no other pointer.
kvloft_status kvloft_pool_copy(const struct kvloft_copy_request *request, struct kvloft_op **out_op);

// Gives the size of a snapshot or a demote, and the generation to hand to `kvloft_export`. It changes
// nothing.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_export_size(const struct kvloft_cache *cache,
                                 const struct kvloft_export_request *request,
                                 struct kvloft_export_info *out_info);

// Snapshots or demotes one space of a sequence into the caller's buffer. If the space has changed since it
// was sized, that is `KVLOFT_ERROR_STALE`. Another operation on the space, or a step in progress, is
// `KVLOFT_ERROR_BUSY`. A refusal writes nothing. One that fails or is cancelled leaves the sequence as it
// was, and unspecified bytes in the buffer. The operation counts the bytes of the export.
//
// Threads: any. Holds the pages for reading, keeps the sequence busy, and borrows the state, the buffer and
// the event, until it returns or until `*out_op` has retired. Keeps no other pointer.
kvloft_status kvloft_export(const struct kvloft_cache *cache,
                            const struct kvloft_export_request *request,
                            struct kvloft_op **out_op);

// Reads and checks an export's envelope, which is its first `KVLOFT_ENVELOPE_BYTES`. The rest need not
// follow.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_export_describe(const void *buffer,
                                     size_t buffer_size,
                                     struct kvloft_export_info *out_info);

// Restores or promotes one space of a sequence from an export. Another sequence's export is
// `KVLOFT_ERROR_MISMATCH`, and a changed one `KVLOFT_ERROR_DAMAGED`. All of it is verified before anything
// is written, so an import that is refused, damaged, late or cancelled changes neither the sequence nor the
// destination. Once it writes, no cancel or timeout stops it; if the pool's device or file then fails, the
// sequence is left without that state. The operation counts the bytes written to the destination.
//
// Threads: any. Holds the pages for writing, keeps the sequence busy, and borrows the state, the buffer and
// the event, until it returns or until `*out_op` has retired. Keeps no other pointer.
kvloft_status kvloft_import(const struct kvloft_cache *cache,
                            const struct kvloft_import_request *request,
                            struct kvloft_op **out_op);

// Loads a lease's parts into pages, verifies and publishes them, and adds them to the lease. A block that
// another request is loading is waited for and not loaded again: it comes out as a duplicate. The result is
// filled in whatever the status, and pages that were not loaded count as refused.
//
// Threads: any. Holds the pages for writing, and borrows `out_freed`, `out_result` and the event, until it
// returns or until `*out_op` has retired. The cache owns the pages that it stores.
kvloft_status kvloft_cache_fetch(const struct kvloft_cache *cache,
                                 const struct kvloft_fetch_request *request,
                                 struct kvloft_publish_result *out_result,
                                 struct kvloft_op **out_op);

// Takes resident blocks by salt, by identity, or all of them with a prefix of "", and leaves the store as
// it is. `kvloft_store_purge` does this too, for every cache that was opened on its handle. No match finds
// the blocks again, whoever holds them keeps them, and the next evictions return their pages first.
// `out_count` may be NULL.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_cache_purge(const struct kvloft_cache *cache,
                                 const struct kvloft_purge_request *request,
                                 uint64_t *out_count);

// What the cache holds now.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_cache_stats(const struct kvloft_cache *cache, struct kvloft_cache_usage *out_usage);

// Takes the events since the last call. `on_event` gets each in order. `on_batch` gets them all as one batch
// in vLLM's msgpack from the data-parallel `rank`, which holds tokens and salts. One of the two may be
// NULL, and neither is called if nothing has happened.
//
// Threads: any, but one at a time if the order is to be kept. The callbacks may use the cache. Keeps no
// pointer.
kvloft_status kvloft_cache_take_events(const struct kvloft_cache *cache,
                                       uint32_t rank,
                                       kvloft_event_fn on_event,
                                       kvloft_bytes_fn on_batch,
                                       void *user);

// Writes the routing hash of each whole block to `out_hashes`, and its chain hash to `out_chain`. Either
// may be NULL. `*out_count` is the number of blocks; more than `capacity` is `KVLOFT_ERROR_LIMIT`.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_routing_hashes(const struct kvloft_prompt *prompt,
                                    uint32_t block_tokens,
                                    uint64_t *out_hashes,
                                    uint64_t *out_chain,
                                    size_t capacity,
                                    size_t *out_count);

// The hash of an engine's identifier for an image or another object, as its events give it.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_routing_media_hash(const char *identifier, uint64_t *out_hash);

// Opens an empty filter.
//
// Threads: any. Keeps no pointer. End `*out_filter` with `kvloft_filter_close`.
kvloft_status kvloft_filter_open(const struct kvloft_filter_options *options,
                                 struct kvloft_filter **out_filter);

// Ends the handle. The table is freed once no index fills it.
//
// Threads: any, as the handle's only user. Takes `filter`.
kvloft_status kvloft_filter_close(struct kvloft_filter *filter);

// Adds an owner to each chain hash; only a key's first owner changes the table. It stops at a key that
// finds no room, which changes nothing, with `KVLOFT_ERROR_NO_SPACE`. `out_done`, unless NULL, gets the
// number of keys before that one.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_filter_insert(const struct kvloft_filter *filter,
                                   const uint64_t *keys,
                                   size_t n_keys,
                                   size_t *out_done);

// Takes an owner from each chain hash; only a key's last owner changes the table. It stops at a key that is
// absent, with `KVLOFT_ERROR_INVALID`. `out_done`, unless NULL, gets the number of keys before that one.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_filter_remove(const struct kvloft_filter *filter,
                                   const uint64_t *keys,
                                   size_t n_keys,
                                   size_t *out_done);

// Gives `sink` a checksummed message of this kind (a `KVLOFT_FILTER_*`) to carry to the replicas. For a
// delta with no change, `sink` is not called.
//
// Threads: any, but messages must reach a replica in the order they were made. Keeps no pointer.
kvloft_status kvloft_filter_publish(const struct kvloft_filter *filter,
                                    uint32_t kind,
                                    kvloft_bytes_fn sink,
                                    void *user);

// Opens a replica with every lane offline. `seed` is the filters', and 0 means Dynamo's.
//
// Threads: any. Keeps no pointer. End `*out_replica` with `kvloft_replica_close`.
kvloft_status kvloft_replica_open(uint32_t block_tokens, uint64_t seed, struct kvloft_replica **out_replica);

// Frees a replica.
//
// Threads: any, as the handle's only user. Takes `replica`.
kvloft_status kvloft_replica_close(struct kvloft_replica *replica);

// Gives a lane a message from `kvloft_filter_publish`. One that it has seen is ignored. A gap
// (`KVLOFT_ERROR_STALE`) or a bad message takes this lane offline until it gets a snapshot. So does a NULL
// message of size 0, without an error.
//
// Threads: any; a query never sees half a message. Keeps no pointer.
kvloft_status kvloft_replica_apply(const struct kvloft_replica *replica,
                                   uint32_t lane,
                                   const uint8_t *message,
                                   size_t size);

// The longest prefix in each lane. About one answer in 10,000 is a block too long. Allocates nothing.
//
// Threads: any; queries do not block each other. Keeps no pointer.
kvloft_status kvloft_replica_query(const struct kvloft_replica *replica,
                                   const struct kvloft_prompt *prompt,
                                   struct kvloft_lane_matches *out_matches);

// Opens an index, empty or from a dump.
//
// Threads: any. Keeps no pointer. End `*out_index` with `kvloft_index_close`.
kvloft_status kvloft_index_open(const struct kvloft_index_options *options, struct kvloft_index **out_index);

// Frees an index, and takes its blocks out of its filter.
//
// Threads: any, as the handle's only user. Takes `index`.
kvloft_status kvloft_index_close(struct kvloft_index *index);

// Records that a worker holds a chain of blocks, with one id for each. `parent` points to the id of the
// block before them, on any tier, or is NULL if they start a prompt. An id that named another block moves.
// Tokens with no salt take their parent's.
//
// An unknown parent, a block that is its own parent, and blocks that do not fit the ids are
// `KVLOFT_ERROR_INVALID`. Reaching `max_bytes` is `KVLOFT_ERROR_NO_SPACE`. Neither changes any block.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_index_insert(const struct kvloft_index *index,
                                  struct kvloft_worker worker,
                                  uint32_t tier,
                                  const uint64_t *parent,
                                  const uint64_t *ids,
                                  size_t n_ids,
                                  const struct kvloft_prompt *blocks);

// Records that a worker no longer holds these blocks on a tier. Their descendants stay, and count again
// once the hole is filled. Unknown ids are counted, and are no error.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_index_remove(const struct kvloft_index *index,
                                  struct kvloft_worker worker,
                                  uint32_t tier,
                                  const uint64_t *ids,
                                  size_t n_ids);

// Forgets a worker's blocks on one tier, or on `KVLOFT_INDEX_ALL_TIERS`. Its sequence number stays.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_index_clear(const struct kvloft_index *index,
                                 struct kvloft_worker worker,
                                 uint32_t tier);

// Forgets a worker's blocks and its sequence number. Its rank may be `KVLOFT_INDEX_ALL_RANKS`.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_index_remove_worker(const struct kvloft_index *index, struct kvloft_worker worker);

// Takes one msgpack batch of KV events, as vLLM or SGLang published it. `mode` is a `KVLOFT_BATCH_*`.
// A bad event costs only itself. A batch that cannot be read at all is `KVLOFT_ERROR_INVALID`.
//
// Threads: any, but one worker's batches must come in order. Keeps no pointer.
kvloft_status kvloft_index_apply(const struct kvloft_index *index,
                                 struct kvloft_worker worker,
                                 uint32_t mode,
                                 uint64_t sequence,
                                 const uint8_t *payload,
                                 size_t size,
                                 struct kvloft_batch_report *out_report);

// Lists the workers that hold a prompt's first block, in order of id and rank. `*out_count` is their
// number; more than `capacity` is `KVLOFT_ERROR_LIMIT`. Hashes only as far as the match goes, and
// allocates nothing.
//
// Threads: any; queries do not block each other. Keeps no pointer.
kvloft_status kvloft_index_query(const struct kvloft_index *index,
                                 const struct kvloft_prompt *prompt,
                                 struct kvloft_overlap *out_overlaps,
                                 size_t capacity,
                                 size_t *out_count);

// Sizes and counters. `worker` is NULL for all workers together.
//
// Threads: any; it takes its turn with the writes. Keeps no pointer.
kvloft_status kvloft_index_get_stats(const struct kvloft_index *index,
                                     const struct kvloft_worker *worker,
                                     struct kvloft_index_stats *out_stats);

// Gives `sink` every worker's blocks and sequence number, as of one moment between two writes.
// `kvloft_index_open` loads them.
//
// Threads: any; writes wait while it is made, and queries go on. Keeps no pointer.
kvloft_status kvloft_index_dump(const struct kvloft_index *index, kvloft_bytes_fn sink, void *user);

// Queries the index and picks one of the candidates, which lie `stride` bytes apart. `selection` may be
// NULL.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_index_route(const struct kvloft_index *index,
                                 const struct kvloft_prompt *prompt,
                                 const struct kvloft_candidate *candidates,
                                 size_t n_candidates,
                                 size_t stride,
                                 const struct kvloft_selection *selection,
                                 struct kvloft_choice *out_choice);

// As `kvloft_index_route`, from overlaps that the caller has already, in order of id and rank.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_select_worker(const struct kvloft_overlap *overlaps,
                                   size_t n_overlaps,
                                   size_t prompt_tokens,
                                   uint32_t block_tokens,
                                   const struct kvloft_candidate *candidates,
                                   size_t n_candidates,
                                   size_t stride,
                                   const struct kvloft_selection *selection,
                                   struct kvloft_choice *out_choice);

// Gives `each` every series of this process's stores, tiers, queues, indexes and caches, with those of one
// metric together. They are always counted, and outlive their handles. A forked child starts from zero.
//
// Threads: any. It makes no other call wait. The callback may call kvloft. Keeps no pointer.
kvloft_status kvloft_metrics_read(kvloft_metric_fn each, void *user);

// Gives `sink` the same series in Prometheus's text format, version 0.0.4, in one call and with no NUL.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_metrics_text(kvloft_bytes_fn sink, void *user);

// Starts recording the whole process to a file that any number of processes may share, after ending the
// session that is running. It takes the place of the variable `KVLOFT_RECORDS`. `settings` may be NULL. It
// fails if the file cannot be used, unless it is only locked. Later trouble with the file costs records
// only.
//
// Threads: any. Keeps no pointer.
kvloft_status kvloft_records_start(const char *path, const struct kvloft_records_options *settings);

// Waits until all that was recorded so far is in the file, or says why it is not. `exit` does so too, for
// up to 2 s.
//
// Threads: any.
kvloft_status kvloft_records_flush(uint32_t timeout_ms);

// Flushes, and ends the session whatever it returns. `KVLOFT_RECORDS` starts none afterwards.
//
// Threads: any.
kvloft_status kvloft_records_stop(uint32_t timeout_ms);

// Records the engine's own mark, or with a duration, a span that ends now. `detail` may be NULL. Both are
// stored as they are. With no recording, it does nothing.
//
// Threads: any. It never waits for the file. Keeps no pointer.
kvloft_status kvloft_records_mark(const char *name, const char *detail, uint64_t duration_ns);

// Gives `each` the sessions of a file, oldest first. `out_skipped` counts the rows that did not decode. A
// file of another format version is `KVLOFT_ERROR_MISMATCH`, and one that stays locked for 5 s is
// `KVLOFT_ERROR_BUSY`.
//
// Threads: any. The callback may call kvloft, and holds up no writer. Keeps no pointer.
kvloft_status kvloft_records_sessions(const char *path,
                                      kvloft_session_fn each,
                                      void *user,
                                      uint64_t *out_skipped);

// As `kvloft_records_sessions`, for the records of a `kind` and a `session`, by session and then by sequence
// number. NULL is every kind, and 0 every session. Its memory does not grow with the file.
//
// Threads: any. The callback may call kvloft, and holds up no writer. Keeps no pointer.
kvloft_status kvloft_records_read(const char *path,
                                  const char *kind,
                                  uint64_t session,
                                  kvloft_record_fn each,
                                  void *user,
                                  uint64_t *out_skipped);

// Keeps the newest `keep` sessions of a file, and says how many went. What a running process writes under a
// pruned session goes at the next prune.
//
// Threads: any, and other processes may write meanwhile. Keeps no pointer.
kvloft_status kvloft_records_prune(const char *path, uint64_t keep, uint64_t *out_pruned);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KVLOFT_H */
