#ifndef KVLOFT_H
#define KVLOFT_H
#include <stddef.h>
#include <stdint.h>
#define KVLOFT_LOG_ERROR 1
#define KVLOFT_LOG_WARNING 2
#define KVLOFT_LOG_INFO 3
#define KVLOFT_LOG_DEBUG 4
#define KVLOFT_ITEM_FAILED 0
#define KVLOFT_ITEM_DONE 1
#define KVLOFT_ITEM_MISSING 2
#define KVLOFT_ITEM_WRONG_SIZE 3
#define KVLOFT_ITEM_DAMAGED 4
#define KVLOFT_ITEM_NO_ROOM 5
#define KVLOFT_ITEM_WRITE_LIMIT 6
#define KVLOFT_MAX_METADATA_BYTES 32
#define KVLOFT_TIER_MEMORY 1
#define KVLOFT_TIER_DISK 2
#define KVLOFT_TIER_MOONCAKE 3
#define KVLOFT_TIER_VALKEY 4
#define KVLOFT_MEMORY_HOST 0
#define KVLOFT_MEMORY_PINNED 1
#define KVLOFT_MEMORY_CUDA 2
#define KVLOFT_MEMORY_FILE 3
#define KVLOFT_REGION_REMOTE 1
#define KVLOFT_SPACE_PAGED 0
#define KVLOFT_SPACE_RECURRENT 1
#define KVLOFT_SPACE_WINDOW 2
#define KVLOFT_SPACE_RING 3
#define KVLOFT_SPACE_ENCODER 4
#define KVLOFT_SPACE_NOT_CACHEABLE 1
#define KVLOFT_STEP_BEGIN 1
#define KVLOFT_STEP_PREFILL 2
#define KVLOFT_STEP_DECODE 3
#define KVLOFT_STEP_CAPTURED 1
#define KVLOFT_STEP_TAINTED 2
#define KVLOFT_NO_PAGE 4294967295
#define KVLOFT_ACCEPT_CLEAN 0
#define KVLOFT_ACCEPT_BEST_EFFORT 1
#define KVLOFT_ACCEPT_EXACT 2
#define KVLOFT_STOP_COMPLETE 1
#define KVLOFT_STOP_MISSING 2
#define KVLOFT_STOP_DEADLINE 3
#define KVLOFT_STOP_TIER_DOWN 4
#define KVLOFT_STOP_NO_CHECKPOINT 5
#define KVLOFT_STOP_TAINTED 6
#define KVLOFT_STOP_NOT_CACHEABLE 7
#define KVLOFT_MAX_TIERS 8
#define KVLOFT_PUBLISH_STORED 1
#define KVLOFT_PUBLISH_DUPLICATE 2
#define KVLOFT_PUBLISH_REFUSED 3
#define KVLOFT_PUBLISH_RESERVED 4
#define KVLOFT_EVICT_DRY_RUN 1
#define KVLOFT_EVICT_ALL_OR_NOTHING 2
#define KVLOFT_EVICT_DONE 1
#define KVLOFT_EVICT_MISSING 2
#define KVLOFT_EVICT_PINNED 3
#define KVLOFT_EVICT_SHORT 4
#define KVLOFT_ELEMENT_BYTES 0
#define KVLOFT_ELEMENT_F16 1
#define KVLOFT_ELEMENT_BF16 2
#define KVLOFT_ELEMENT_F32 3
#define KVLOFT_MAX_AXES 4
#define KVLOFT_ORDER_CONTIGUOUS 0
#define KVLOFT_ORDER_LAYER_PAGE_PART 1
#define KVLOFT_ORDER_LAYER_PART_PAGE 2
#define KVLOFT_ALL_LAYERS 4294967295
#define KVLOFT_VIEW_READ_ONLY 0
#define KVLOFT_VIEW_WRITABLE 1
#define KVLOFT_NOT_A_FILE 18446744073709551615ull
#define KVLOFT_NIXL_DRAM 0
#define KVLOFT_NIXL_VRAM 1
#define KVLOFT_NIXL_FILE 4
#define KVLOFT_ENCODING_LOSSLESS 0
#define KVLOFT_ENCODING_Q8 1
#define KVLOFT_ENCODING_Q4 2
#define KVLOFT_EXPORT_SNAPSHOT 0
#define KVLOFT_EXPORT_DEMOTE 1
#define KVLOFT_ENVELOPE_BYTES 256
#define KVLOFT_IMPORT_RESTORE 0
#define KVLOFT_IMPORT_PROMOTE 1
#define KVLOFT_OFFLOAD_NONE 0
#define KVLOFT_OFFLOAD_WRITE_THROUGH 1
#define KVLOFT_OFFLOAD_WRITE_BACK 2
#define KVLOFT_POLICY_ADAPTIVE 0
#define KVLOFT_POLICY_LRU 1
#define KVLOFT_RESIDENT_EVENTS 1
#define KVLOFT_EVENT_STORED 1
#define KVLOFT_EVENT_REMOVED 2
#define KVLOFT_EVENT_CLEARED 3
#define KVLOFT_PROMPT_EAGLE 1
#define KVLOFT_FILTER_DELTA 0
#define KVLOFT_FILTER_SNAPSHOT 1
#define KVLOFT_FILTER_HEARTBEAT 2
#define KVLOFT_REPLICA_LANES 16
#define KVLOFT_INDEX_DEVICE 0
#define KVLOFT_INDEX_HOST 1
#define KVLOFT_INDEX_DISK 2
#define KVLOFT_INDEX_ALL_TIERS 4294967295
#define KVLOFT_INDEX_ALL_RANKS 4294967295
#define KVLOFT_INDEX_COUNT_COPIES 1
#define KVLOFT_BATCH_NUMBERED 0
#define KVLOFT_BATCH_UNNUMBERED 1
#define KVLOFT_BATCH_RESTART 2
#define KVLOFT_OUTCOME_APPLIED 0
#define KVLOFT_OUTCOME_REPEATED 1
#define KVLOFT_OUTCOME_GAP 2
#define KVLOFT_WEIGHT_NONE -1.0
#define KVLOFT_METRIC_COUNTER 0
#define KVLOFT_METRIC_GAUGE 1
#define KVLOFT_METRIC_HISTOGRAM 2
#define KVLOFT_RECORDS_BASIC 0
#define KVLOFT_RECORDS_FULL 1
#define KVLOFT_RECORDS_MAX_TEXT 4096
typedef struct kvloft_borrow kvloft_borrow;
typedef struct kvloft_cache kvloft_cache;
typedef struct kvloft_filter kvloft_filter;
typedef struct kvloft_index kvloft_index;
typedef struct kvloft_layers kvloft_layers;
typedef struct kvloft_op kvloft_op;
typedef struct kvloft_pool kvloft_pool;
typedef struct kvloft_replica kvloft_replica;
typedef struct kvloft_reservation kvloft_reservation;
typedef struct kvloft_sequence kvloft_sequence;
typedef struct kvloft_store kvloft_store;
typedef struct kvloft_view kvloft_view;
typedef int32_t kvloft_status;
typedef void (*kvloft_log_fn)(void *user, uint32_t level, const char *message);
typedef struct kvloft_op_state {
  uint32_t struct_size;
  kvloft_status status;
  uint32_t done;
  uint32_t retired;
  uint64_t bytes_moved;
  uint64_t bytes_total;
} kvloft_op_state;
typedef struct kvloft_store_options {
  uint32_t struct_size;
  uint32_t timeout_ms;
  uint32_t connect_timeout_ms;
  uint32_t copy_threads;
  uint64_t max_ops;
  uint64_t max_bytes;
} kvloft_store_options;
typedef struct kvloft_segment {
  void *data;
  uint64_t size;
  uint64_t region;
  uint64_t offset;
} kvloft_segment;
typedef struct kvloft_item {
  const char *name;
  void *data;
  uint64_t size;
  const struct kvloft_segment *segments;
  size_t n_segments;
  const char *parent;
  const char *group;
  int32_t priority;
  uint32_t outcome;
  uint64_t object_size;
  uint8_t metadata[KVLOFT_MAX_METADATA_BYTES];
  size_t metadata_size;
} kvloft_item;
typedef struct kvloft_purge_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const char *prefix;
  const void *salt;
  size_t salt_size;
  const uint8_t *identity;
} kvloft_purge_request;
typedef struct kvloft_stats {
  uint32_t struct_size;
  uint32_t n_tiers;
  uint32_t medium;
  uint32_t is_down;
  uint64_t queued_writes;
  uint64_t dropped_writes;
  uint64_t budget_bytes;
  uint64_t table_bytes;
  uint64_t capacity_bytes;
  uint64_t free_bytes;
  uint64_t object_bytes;
  uint64_t pinned_bytes;
  uint64_t objects;
  uint64_t max_objects;
  uint64_t handles;
  uint64_t written_bytes;
} kvloft_stats;
typedef struct kvloft_region {
  uint32_t struct_size;
  uint32_t memory_type;
  void *data;
  uint64_t size;
  uint32_t device_id;
  uint32_t flags;
  uint64_t file_offset;
} kvloft_region;
typedef struct kvloft_digest {
  uint8_t bytes[32];
} kvloft_digest;
typedef struct kvloft_field {
  const char *name;
  const void *value;
  size_t value_size;
} kvloft_field;
typedef struct kvloft_space {
  uint32_t kind;
  uint32_t version;
  uint32_t checkpoint_interval;
  uint32_t window_tokens;
  uint32_t flags;
  uint32_t n_pages;
  uint64_t page_bytes;
  const struct kvloft_pool *pool;
} kvloft_space;
typedef struct kvloft_resident_options {
  uint32_t struct_size;
  uint32_t flags;
  const struct kvloft_pool *pool;
  uint32_t n_pages;
  uint32_t offload;
  uint64_t page_bytes;
  uint64_t max_bytes;
  uint32_t policy;
  uint32_t max_variants;
} kvloft_resident_options;
typedef struct kvloft_cache_options {
  uint32_t struct_size;
  uint32_t block_tokens;
  const struct kvloft_store *store;
  const struct kvloft_space *spaces;
  size_t n_spaces;
  uint32_t space_stride;
  uint32_t shards;
  const struct kvloft_resident_options *resident;
  uint32_t lease_ttl_ms;
  uint32_t flags;
  uint64_t max_leased_bytes;
} kvloft_cache_options;
typedef struct kvloft_adapter {
  struct kvloft_digest digest;
  float scale;
} kvloft_adapter;
typedef struct kvloft_media {
  struct kvloft_digest digest;
  uint64_t position;
  uint64_t n_tokens;
} kvloft_media;
typedef struct kvloft_scope {
  uint32_t struct_size;
  uint32_t flags;
  const void *salt;
  size_t salt_size;
  const struct kvloft_adapter *adapters;
  size_t n_adapters;
  const struct kvloft_media *media;
  size_t n_media;
  const char *adapter_name;
} kvloft_scope;
typedef struct kvloft_key {
  uint8_t tenant[16];
  uint8_t block[16];
} kvloft_key;
typedef struct kvloft_append_request {
  uint32_t struct_size;
  uint32_t flags;
  const uint32_t *tokens;
  size_t n_tokens;
  const struct kvloft_media *media;
  size_t n_media;
} kvloft_append_request;
typedef struct kvloft_step {
  uint32_t struct_size;
  uint32_t kind;
  size_t first_token;
  size_t n_tokens;
  uint64_t flags;
} kvloft_step;
typedef struct kvloft_space_state {
  uint32_t struct_size;
  uint32_t tainted;
  uint64_t generation;
  size_t valid_tokens;
  size_t demoted_tokens;
  size_t last_boundary;
  size_t next_checkpoint;
  struct kvloft_digest provenance;
} kvloft_space_state;
typedef struct kvloft_match_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_sequence *sequence;
  uint32_t shard;
  uint32_t accept;
  size_t known_tokens;
  size_t max_tokens;
  uint32_t ttl_ms;
  uint32_t space;
  size_t step_tokens;
  const struct kvloft_digest *media;
} kvloft_match_request;
typedef uint64_t kvloft_lease;
typedef struct kvloft_match_result {
  uint32_t struct_size;
  uint32_t stop;
  size_t n_tokens;
  kvloft_lease lease;
  size_t n_parts;
  size_t resident_tokens;
  size_t paged_tokens;
  size_t tier_tokens[KVLOFT_MAX_TIERS];
} kvloft_match_result;
typedef struct kvloft_adopt_request {
  uint32_t struct_size;
  uint32_t ttl_ms;
  const struct kvloft_sequence *sequence;
  const uint32_t *pages;
  const uint32_t *page_spaces;
  size_t n_pages;
} kvloft_adopt_request;
typedef struct kvloft_parts {
  uint32_t struct_size;
  uint32_t n_parts;
  size_t first_part;
  size_t first_block;
} kvloft_parts;
typedef struct kvloft_publish_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_sequence *sequence;
  size_t block;
  uint32_t space;
  uint32_t shard;
  uint32_t flags;
  int32_t priority;
  const void *data;
  uint64_t size;
  const struct kvloft_segment *segments;
  size_t n_segments;
  uint64_t reserve_size;
  const uint32_t *pages;
  size_t n_pages;
  uint64_t classes;
  uint32_t *out_pages;
  uint32_t *out_freed;
  const struct kvloft_digest *media;
} kvloft_publish_request;
typedef struct kvloft_publish_result {
  uint32_t struct_size;
  uint32_t outcome;
  struct kvloft_reservation *reservation;
  size_t n_duplicate;
  size_t n_stored;
  size_t n_refused;
  size_t n_freed;
  size_t n_displaced;
} kvloft_publish_result;
typedef struct kvloft_evict_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_key *key;
  uint32_t space;
  uint32_t flags;
  uint64_t target_bytes;
  uint64_t max_bytes;
  uint64_t classes;
  uint64_t protected_bytes;
  uint32_t *out_pages;
  size_t capacity;
} kvloft_evict_request;
typedef struct kvloft_evict_result {
  uint32_t struct_size;
  uint32_t outcome;
  uint64_t objects;
  uint64_t bytes;
  size_t n_pages;
} kvloft_evict_result;
typedef struct kvloft_axis {
  uint64_t count;
  uint64_t stride;
} kvloft_axis;
typedef struct kvloft_plane {
  uint64_t region;
  uint64_t offset;
  uint64_t page_stride;
  uint64_t run_bytes;
  struct kvloft_axis axes[KVLOFT_MAX_AXES];
  size_t n_axes;
  uint32_t layer;
  uint32_t element;
} kvloft_plane;
typedef struct kvloft_tensor {
  uint64_t region;
  uint64_t offset;
} kvloft_tensor;
typedef struct kvloft_shape {
  uint32_t struct_size;
  uint32_t order;
  const struct kvloft_tensor *tensors;
  size_t n_tensors;
  uint32_t n_pages;
  uint32_t n_layers;
  uint32_t n_parts;
  uint32_t element;
  uint64_t part_bytes;
  uint64_t alignment;
} kvloft_shape;
typedef struct kvloft_span {
  uint32_t memory_type;
  uint32_t device_id;
  void *data;
  uint64_t file_offset;
  uint64_t size;
} kvloft_span;
typedef struct kvloft_nixl_descriptor {
  size_t addr;
  size_t len;
  uint64_t dev_id;
} kvloft_nixl_descriptor;
typedef struct kvloft_save_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_pool *pool;
  const uint32_t *pages;
  size_t n_pages;
  const struct kvloft_sequence *sequence;
  size_t first_block;
  uint32_t space;
  uint32_t shard;
  uint32_t flags;
  int32_t priority;
  void *after_event;
} kvloft_save_request;
typedef struct kvloft_transfer_result {
  uint32_t struct_size;
  uint32_t n_good;
  uint32_t n_copied;
} kvloft_transfer_result;
typedef struct kvloft_load_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_pool *pool;
  const uint32_t *pages;
  size_t n_pages;
  kvloft_lease lease;
  size_t first_part;
  void *after_event;
} kvloft_load_request;
typedef struct kvloft_copy_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_pool *from;
  const uint32_t *from_pages;
  const struct kvloft_pool *to;
  const uint32_t *to_pages;
  size_t n_pages;
  void *after_event;
} kvloft_copy_request;
typedef struct kvloft_export_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_sequence *sequence;
  uint32_t action;
  uint32_t encoding;
  uint32_t space;
  uint32_t shard;
  size_t first_token;
  size_t end_token;
  const struct kvloft_pool *pool;
  const uint32_t *pages;
  size_t n_pages;
  const void *state;
  size_t state_size;
  uint64_t generation;
  void *buffer;
  size_t buffer_size;
  void *after_event;
} kvloft_export_request;
typedef struct kvloft_export_info {
  uint32_t struct_size;
  uint32_t encoding;
  uint64_t size;
  uint64_t generation;
  uint32_t space;
  uint32_t shard;
  size_t first_token;
  size_t end_token;
  uint64_t state_size;
  size_t n_pages;
  struct kvloft_digest provenance;
  uint32_t tainted;
  uint32_t kind;
} kvloft_export_info;
typedef struct kvloft_import_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  const struct kvloft_sequence *sequence;
  uint32_t action;
  uint32_t flags;
  uint32_t space;
  uint32_t shard;
  size_t first_token;
  size_t end_token;
  const struct kvloft_pool *pool;
  const uint32_t *pages;
  size_t n_pages;
  void *state;
  size_t state_size;
  const void *buffer;
  size_t buffer_size;
  void *after_event;
} kvloft_import_request;
typedef struct kvloft_fetch_request {
  uint32_t struct_size;
  uint32_t timeout_ms;
  kvloft_lease lease;
  const uint32_t *pages;
  size_t n_pages;
  uint32_t *out_freed;
  uint64_t classes;
  int32_t priority;
  uint32_t space;
  void *after_event;
} kvloft_fetch_request;
typedef struct kvloft_cache_usage {
  uint32_t struct_size;
  uint32_t live_leases;
  uint64_t expired_leases;
  uint64_t resident_bytes;
  uint64_t pinned_bytes;
  uint64_t leased_bytes;
  uint64_t purged_bytes;
} kvloft_cache_usage;
typedef struct kvloft_block_media {
  uint64_t block;
  uint64_t hash;
} kvloft_block_media;
typedef struct kvloft_prompt {
  uint32_t struct_size;
  uint32_t flags;
  const uint32_t *tokens;
  size_t n_tokens;
  const uint64_t *hashes;
  size_t n_hashes;
  const char *lora;
  const char *salt;
  const struct kvloft_block_media *media;
  size_t n_media;
} kvloft_prompt;
typedef struct kvloft_event {
  uint32_t struct_size;
  uint32_t kind;
  const uint64_t *parent;
  const uint64_t *ids;
  size_t n_ids;
  const struct kvloft_prompt *blocks;
} kvloft_event;
typedef void (*kvloft_event_fn)(void *user, const struct kvloft_event *event);
typedef void (*kvloft_bytes_fn)(void *user, const uint8_t *bytes, size_t size);
typedef struct kvloft_filter_options {
  uint32_t struct_size;
  uint32_t max_kicks;
  uint64_t blocks;
  uint64_t seed;
} kvloft_filter_options;
typedef struct kvloft_lane_matches {
  uint32_t struct_size;
  uint32_t online;
  uint32_t blocks[KVLOFT_REPLICA_LANES];
} kvloft_lane_matches;
typedef struct kvloft_index_options {
  uint32_t struct_size;
  uint32_t block_tokens;
  uint64_t max_bytes;
  const struct kvloft_filter *filter;
  const uint8_t *dump;
  size_t dump_size;
  uint32_t flags;
  uint32_t reserved;
} kvloft_index_options;
typedef struct kvloft_worker {
  uint64_t id;
  uint32_t rank;
} kvloft_worker;
typedef struct kvloft_batch_report {
  uint32_t struct_size;
  uint32_t outcome;
  uint64_t next_sequence;
  uint32_t rank;
  uint32_t applied_events;
  uint32_t skipped_events;
  uint32_t rejected_events;
  char first_rejection[160];
} kvloft_batch_report;
typedef struct kvloft_overlap {
  uint64_t worker_id;
  uint32_t rank;
  uint32_t device_blocks;
  uint32_t host_blocks;
  uint32_t disk_blocks;
} kvloft_overlap;
typedef struct kvloft_index_stats {
  uint32_t struct_size;
  uint32_t workers;
  uint64_t device_blocks;
  uint64_t host_blocks;
  uint64_t disk_blocks;
  uint64_t next_sequence;
  uint64_t bytes;
  uint64_t filter_omitted_blocks;
  uint64_t malformed_events;
  uint64_t own_parent_events;
  uint64_t unknown_parent_events;
  uint64_t misfit_events;
  uint64_t over_limit_events;
  uint64_t skipped_events;
  uint64_t unknown_removals;
  uint64_t unreadable_batches;
  uint64_t repeated_batches;
  uint64_t gaps;
} kvloft_index_stats;
typedef struct kvloft_candidate {
  uint64_t worker_id;
  uint32_t rank;
  uint32_t requests;
  uint64_t prefill_tokens;
  uint64_t decode_blocks;
} kvloft_candidate;
typedef struct kvloft_selection {
  uint32_t struct_size;
  uint32_t shared_blocks;
  uint64_t seed;
  double temperature;
  double device_credit;
  double host_credit;
  double disk_credit;
  double shared_credit;
  double credit_decay;
  double prefill_weight;
  double request_weight;
} kvloft_selection;
typedef struct kvloft_choice {
  uint32_t struct_size;
  uint32_t candidate;
  double cost;
  struct kvloft_overlap overlap;
} kvloft_choice;
typedef struct kvloft_label {
  const char *name;
  const char *value;
} kvloft_label;
typedef struct kvloft_bucket {
  double bound_seconds;
  uint64_t count;
} kvloft_bucket;
typedef struct kvloft_metric {
  uint32_t struct_size;
  uint32_t kind;
  const char *name;
  const char *help;
  const struct kvloft_label *labels;
  size_t n_labels;
  uint64_t value;
  double sum_seconds;
  const struct kvloft_bucket *buckets;
  size_t n_buckets;
} kvloft_metric;
typedef void (*kvloft_metric_fn)(void *user, const struct kvloft_metric *metric);
typedef struct kvloft_records_options {
  uint32_t struct_size;
  uint32_t level;
  const char *label;
  uint64_t max_bytes;
} kvloft_records_options;
typedef struct kvloft_session {
  uint32_t struct_size;
  uint32_t pid;
  uint64_t id;
  uint64_t start_us;
  const char *version;
  const char *label;
  const char *system;
  const char *level;
} kvloft_session;
typedef int32_t (*kvloft_session_fn)(void *user, const struct kvloft_session *session);
typedef struct kvloft_record {
  uint32_t struct_size;
  uint32_t reserved;
  uint64_t session;
  uint64_t sequence;
  uint64_t time_ns;
  const char *kind;
  const uint8_t *body;
  size_t body_size;
} kvloft_record;
typedef int32_t (*kvloft_record_fn)(void *user, const struct kvloft_record *record);
#define KVLOFT_OK 0
#define KVLOFT_ERROR_INVALID 1
#define KVLOFT_ERROR_LIMIT 2
#define KVLOFT_ERROR_UNSUPPORTED 3
#define KVLOFT_ERROR_BUSY 4
#define KVLOFT_ERROR_TIMEOUT 5
#define KVLOFT_ERROR_CANCELLED 6
#define KVLOFT_ERROR_IO 7
#define KVLOFT_ERROR_NO_SPACE 8
#define KVLOFT_ERROR_DAMAGED 9
#define KVLOFT_ERROR_MISMATCH 10
#define KVLOFT_ERROR_STALE 11
#define KVLOFT_ERROR_INTERNAL 12
#ifdef __cplusplus
extern "C" {
#endif // __cplusplus
const char *kvloft_last_error(void);
const char *kvloft_version(void);
kvloft_status kvloft_set_log(kvloft_log_fn callback, void *user, uint32_t max_level);
kvloft_status kvloft_op_wait(const struct kvloft_op *op, uint32_t wait_ms, struct kvloft_op_state *out_state);
kvloft_status kvloft_op_wait_done(const struct kvloft_op *op,
                                  uint32_t wait_ms,
                                  struct kvloft_op_state *out_state);
kvloft_status kvloft_op_cancel(const struct kvloft_op *op);
kvloft_status kvloft_op_free(struct kvloft_op *op);
kvloft_status kvloft_store_connect(const char *url,
                                   const struct kvloft_store_options *options,
                                   struct kvloft_store **out_store);
kvloft_status kvloft_store_close(struct kvloft_store *store,
                                 uint32_t timeout_ms);
kvloft_status kvloft_store_flush(const struct kvloft_store *store, uint32_t timeout_ms);
kvloft_status kvloft_store_event_fd(const struct kvloft_store *store, int *out_fd);
kvloft_status kvloft_store_batch_exists(const struct kvloft_store *store,
                                        struct kvloft_item *items,
                                        size_t n_items,
                                        size_t stride,
                                        uint32_t timeout_ms,
                                        struct kvloft_op **out_op);
kvloft_status kvloft_store_batch_get(const struct kvloft_store *store,
                                     struct kvloft_item *items,
                                     size_t n_items,
                                     size_t stride,
                                     uint32_t timeout_ms,
                                     struct kvloft_op **out_op);
kvloft_status kvloft_store_batch_put(const struct kvloft_store *store,
                                     struct kvloft_item *items,
                                     size_t n_items,
                                     size_t stride,
                                     uint32_t timeout_ms,
                                     struct kvloft_op **out_op);
kvloft_status kvloft_store_purge(const struct kvloft_store *store,
                                 const struct kvloft_purge_request *request,
                                 uint64_t *out_count);
kvloft_status kvloft_store_stats(const struct kvloft_store *store,
                                 uint32_t tier,
                                 uint32_t timeout_ms,
                                 struct kvloft_stats *out_stats);
kvloft_status kvloft_store_register(const struct kvloft_store *store,
                                    const struct kvloft_region *region,
                                    uint64_t *out_id);
kvloft_status kvloft_store_unregister(const struct kvloft_store *store, uint64_t region);
kvloft_status kvloft_store_reserve(const struct kvloft_store *store,
                                   struct kvloft_item *item,
                                   size_t item_size,
                                   uint32_t timeout_ms,
                                   struct kvloft_reservation **out_reservation);
kvloft_status kvloft_reservation_bytes(struct kvloft_reservation *reservation,
                                       void **out_data,
                                       size_t *out_size);
kvloft_status kvloft_reservation_commit(struct kvloft_reservation *reservation,
                                        uint32_t timeout_ms,
                                        uint32_t *out_outcome);
kvloft_status kvloft_reservation_abort(struct kvloft_reservation *reservation);
kvloft_status kvloft_store_borrow(const struct kvloft_store *store,
                                  struct kvloft_item *item,
                                  size_t item_size,
                                  uint32_t timeout_ms,
                                  struct kvloft_borrow **out_borrow);
kvloft_status kvloft_borrow_bytes(const struct kvloft_borrow *borrow,
                                  const void **out_data,
                                  size_t *out_size);
kvloft_status kvloft_borrow_release(struct kvloft_borrow *borrow);
kvloft_status kvloft_digest_bytes(const void *data, size_t size, struct kvloft_digest *out_digest);
kvloft_status kvloft_digest_file(const struct kvloft_store *store,
                                 const char *path,
                                 uint32_t timeout_ms,
                                 struct kvloft_digest *out_digest);
kvloft_status kvloft_digest_loaded_binary(const struct kvloft_store *store,
                                          const void *address,
                                          uint32_t timeout_ms,
                                          struct kvloft_digest *out_digest);
kvloft_status kvloft_cache_open(const struct kvloft_field *identity,
                                size_t n_fields,
                                const struct kvloft_cache_options *options,
                                struct kvloft_cache **out_cache);
kvloft_status kvloft_cache_close(struct kvloft_cache *cache);
kvloft_status kvloft_cache_identity(const struct kvloft_cache *cache, uint8_t *out_identity);
kvloft_status kvloft_sequence_new(const struct kvloft_cache *cache,
                                  const uint32_t *tokens,
                                  size_t n_tokens,
                                  const struct kvloft_scope *scope,
                                  struct kvloft_sequence **out_sequence);
kvloft_status kvloft_sequence_key(const struct kvloft_sequence *sequence,
                                  size_t block,
                                  struct kvloft_key *out_key);
kvloft_status kvloft_sequence_append(struct kvloft_sequence *sequence,
                                     const struct kvloft_append_request *request);
kvloft_status kvloft_sequence_advance(const struct kvloft_sequence *sequence, const struct kvloft_step *step);
kvloft_status kvloft_sequence_state(const struct kvloft_sequence *sequence,
                                    uint32_t space,
                                    struct kvloft_space_state *out_state);
kvloft_status kvloft_sequence_fork(const struct kvloft_sequence *sequence,
                                   struct kvloft_sequence **out_fork);
kvloft_status kvloft_sequence_trim(struct kvloft_sequence *sequence, size_t n_tokens);
kvloft_status kvloft_sequence_pages(const struct kvloft_sequence *sequence,
                                    uint32_t space,
                                    uint32_t *out_pages,
                                    size_t capacity,
                                    size_t *out_count);
kvloft_status kvloft_sequence_free(struct kvloft_sequence *sequence);
kvloft_status kvloft_cache_match(const struct kvloft_cache *cache,
                                 const struct kvloft_match_request *request,
                                 struct kvloft_match_result *out_result,
                                 struct kvloft_op **out_op);
kvloft_status kvloft_cache_acquire(const struct kvloft_cache *cache,
                                   const struct kvloft_match_request *request,
                                   struct kvloft_match_result *out_result,
                                   struct kvloft_op **out_op);
kvloft_status kvloft_cache_adopt(const struct kvloft_cache *cache,
                                 const struct kvloft_adopt_request *request,
                                 struct kvloft_match_result *out_result);
kvloft_status kvloft_lease_parts(const struct kvloft_cache *cache,
                                 kvloft_lease lease,
                                 uint32_t space,
                                 struct kvloft_parts *out_parts);
kvloft_status kvloft_lease_borrow(const struct kvloft_cache *cache,
                                  kvloft_lease lease,
                                  size_t part,
                                  uint32_t timeout_ms,
                                  struct kvloft_borrow **out_borrow);
kvloft_status kvloft_lease_reject(const struct kvloft_cache *cache, kvloft_lease lease, size_t part);
kvloft_status kvloft_lease_renew(const struct kvloft_cache *cache, kvloft_lease lease, uint32_t ttl_ms);
kvloft_status kvloft_lease_consume(const struct kvloft_cache *cache,
                                   kvloft_lease lease,
                                   const struct kvloft_sequence *sequence);
kvloft_status kvloft_lease_release(const struct kvloft_cache *cache, kvloft_lease lease);
kvloft_status kvloft_cache_publish(const struct kvloft_cache *cache,
                                   const struct kvloft_publish_request *request,
                                   struct kvloft_publish_result *out_result,
                                   struct kvloft_op **out_op);
kvloft_status kvloft_cache_evict(const struct kvloft_cache *cache,
                                 const struct kvloft_evict_request *request,
                                 struct kvloft_evict_result *out_result);
kvloft_status kvloft_pool_new(const struct kvloft_store *store,
                              const struct kvloft_plane *planes,
                              size_t n_planes,
                              size_t stride,
                              uint32_t n_pages,
                              struct kvloft_pool **out_pool);
kvloft_status kvloft_pool_from_shape(const struct kvloft_store *store,
                                     const struct kvloft_shape *shape,
                                     struct kvloft_pool **out_pool);
kvloft_status kvloft_pool_free(struct kvloft_pool *pool);
kvloft_status kvloft_pool_view(const struct kvloft_pool *pool,
                               const uint32_t *pages,
                               size_t n_pages,
                               uint32_t layer,
                               uint32_t access,
                               struct kvloft_view **out_view);
kvloft_status kvloft_view_spans(const struct kvloft_view *view,
                                struct kvloft_span *out_spans,
                                size_t capacity,
                                size_t *out_count);
kvloft_status kvloft_view_release(struct kvloft_view *view);
kvloft_status kvloft_nixl_regions(const struct kvloft_pool *pool,
                                  uint32_t nixl_type,
                                  struct kvloft_nixl_descriptor *out,
                                  size_t capacity,
                                  size_t *out_count);
kvloft_status kvloft_nixl_descriptors(const struct kvloft_view *view,
                                      uint32_t nixl_type,
                                      struct kvloft_nixl_descriptor *out,
                                      size_t capacity,
                                      size_t *out_count);
kvloft_status kvloft_nixl_pairs(const struct kvloft_view *from,
                                uint32_t from_type,
                                struct kvloft_view *to,
                                uint32_t to_type,
                                struct kvloft_nixl_descriptor *out_from,
                                struct kvloft_nixl_descriptor *out_to,
                                size_t capacity,
                                size_t *out_count);
kvloft_status kvloft_cache_save(const struct kvloft_cache *cache,
                                const struct kvloft_save_request *request,
                                struct kvloft_transfer_result *out_result,
                                struct kvloft_op **out_op);
kvloft_status kvloft_cache_load(const struct kvloft_cache *cache,
                                const struct kvloft_load_request *request,
                                struct kvloft_transfer_result *out_result,
                                struct kvloft_layers **out_layers,
                                struct kvloft_op **out_op);
kvloft_status kvloft_layers_wait(const struct kvloft_layers *layers,
                                 uint32_t layer,
                                 uint32_t wait_ms,
                                 uint32_t *out_ready);
kvloft_status kvloft_layers_wait_stream(const struct kvloft_layers *layers,
                                        uint32_t layer,
                                        void *stream,
                                        uint32_t wait_ms,
                                        uint32_t *out_ready);
kvloft_status kvloft_layers_free(struct kvloft_layers *layers);
kvloft_status kvloft_pool_copy(const struct kvloft_copy_request *request, struct kvloft_op **out_op);
kvloft_status kvloft_export_size(const struct kvloft_cache *cache,
                                 const struct kvloft_export_request *request,
                                 struct kvloft_export_info *out_info);
kvloft_status kvloft_export(const struct kvloft_cache *cache,
                            const struct kvloft_export_request *request,
                            struct kvloft_op **out_op);
kvloft_status kvloft_export_describe(const void *buffer,
                                     size_t buffer_size,
                                     struct kvloft_export_info *out_info);
kvloft_status kvloft_import(const struct kvloft_cache *cache,
                            const struct kvloft_import_request *request,
                            struct kvloft_op **out_op);
kvloft_status kvloft_cache_fetch(const struct kvloft_cache *cache,
                                 const struct kvloft_fetch_request *request,
                                 struct kvloft_publish_result *out_result,
                                 struct kvloft_op **out_op);
kvloft_status kvloft_cache_purge(const struct kvloft_cache *cache,
                                 const struct kvloft_purge_request *request,
                                 uint64_t *out_count);
kvloft_status kvloft_cache_stats(const struct kvloft_cache *cache, struct kvloft_cache_usage *out_usage);
kvloft_status kvloft_cache_take_events(const struct kvloft_cache *cache,
                                       uint32_t rank,
                                       kvloft_event_fn on_event,
                                       kvloft_bytes_fn on_batch,
                                       void *user);
kvloft_status kvloft_routing_hashes(const struct kvloft_prompt *prompt,
                                    uint32_t block_tokens,
                                    uint64_t *out_hashes,
                                    uint64_t *out_chain,
                                    size_t capacity,
                                    size_t *out_count);
kvloft_status kvloft_routing_media_hash(const char *identifier, uint64_t *out_hash);
kvloft_status kvloft_filter_open(const struct kvloft_filter_options *options,
                                 struct kvloft_filter **out_filter);
kvloft_status kvloft_filter_close(struct kvloft_filter *filter);
kvloft_status kvloft_filter_insert(const struct kvloft_filter *filter,
                                   const uint64_t *keys,
                                   size_t n_keys,
                                   size_t *out_done);
kvloft_status kvloft_filter_remove(const struct kvloft_filter *filter,
                                   const uint64_t *keys,
                                   size_t n_keys,
                                   size_t *out_done);
kvloft_status kvloft_filter_publish(const struct kvloft_filter *filter,
                                    uint32_t kind,
                                    kvloft_bytes_fn sink,
                                    void *user);
kvloft_status kvloft_replica_open(uint32_t block_tokens, uint64_t seed, struct kvloft_replica **out_replica);
kvloft_status kvloft_replica_close(struct kvloft_replica *replica);
kvloft_status kvloft_replica_apply(const struct kvloft_replica *replica,
                                   uint32_t lane,
                                   const uint8_t *message,
                                   size_t size);
kvloft_status kvloft_replica_query(const struct kvloft_replica *replica,
                                   const struct kvloft_prompt *prompt,
                                   struct kvloft_lane_matches *out_matches);
kvloft_status kvloft_index_open(const struct kvloft_index_options *options, struct kvloft_index **out_index);
kvloft_status kvloft_index_close(struct kvloft_index *index);
kvloft_status kvloft_index_insert(const struct kvloft_index *index,
                                  struct kvloft_worker worker,
                                  uint32_t tier,
                                  const uint64_t *parent,
                                  const uint64_t *ids,
                                  size_t n_ids,
                                  const struct kvloft_prompt *blocks);
kvloft_status kvloft_index_remove(const struct kvloft_index *index,
                                  struct kvloft_worker worker,
                                  uint32_t tier,
                                  const uint64_t *ids,
                                  size_t n_ids);
kvloft_status kvloft_index_clear(const struct kvloft_index *index,
                                 struct kvloft_worker worker,
                                 uint32_t tier);
kvloft_status kvloft_index_remove_worker(const struct kvloft_index *index, struct kvloft_worker worker);
kvloft_status kvloft_index_apply(const struct kvloft_index *index,
                                 struct kvloft_worker worker,
                                 uint32_t mode,
                                 uint64_t sequence,
                                 const uint8_t *payload,
                                 size_t size,
                                 struct kvloft_batch_report *out_report);
kvloft_status kvloft_index_query(const struct kvloft_index *index,
                                 const struct kvloft_prompt *prompt,
                                 struct kvloft_overlap *out_overlaps,
                                 size_t capacity,
                                 size_t *out_count);
kvloft_status kvloft_index_get_stats(const struct kvloft_index *index,
                                     const struct kvloft_worker *worker,
                                     struct kvloft_index_stats *out_stats);
kvloft_status kvloft_index_dump(const struct kvloft_index *index, kvloft_bytes_fn sink, void *user);
kvloft_status kvloft_index_route(const struct kvloft_index *index,
                                 const struct kvloft_prompt *prompt,
                                 const struct kvloft_candidate *candidates,
                                 size_t n_candidates,
                                 size_t stride,
                                 const struct kvloft_selection *selection,
                                 struct kvloft_choice *out_choice);
kvloft_status kvloft_select_worker(const struct kvloft_overlap *overlaps,
                                   size_t n_overlaps,
                                   size_t prompt_tokens,
                                   uint32_t block_tokens,
                                   const struct kvloft_candidate *candidates,
                                   size_t n_candidates,
                                   size_t stride,
                                   const struct kvloft_selection *selection,
                                   struct kvloft_choice *out_choice);
kvloft_status kvloft_metrics_read(kvloft_metric_fn each, void *user);
kvloft_status kvloft_metrics_text(kvloft_bytes_fn sink, void *user);
kvloft_status kvloft_records_start(const char *path, const struct kvloft_records_options *settings);
kvloft_status kvloft_records_flush(uint32_t timeout_ms);
kvloft_status kvloft_records_stop(uint32_t timeout_ms);
kvloft_status kvloft_records_mark(const char *name, const char *detail, uint64_t duration_ns);
kvloft_status kvloft_records_sessions(const char *path,
                                      kvloft_session_fn each,
                                      void *user,
                                      uint64_t *out_skipped);
kvloft_status kvloft_records_read(const char *path,
                                  const char *kind,
                                  uint64_t session,
                                  kvloft_record_fn each,
                                  void *user,
                                  uint64_t *out_skipped);
kvloft_status kvloft_records_prune(const char *path, uint64_t keep, uint64_t *out_pruned);
#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
#endif  /* KVLOFT_H */
