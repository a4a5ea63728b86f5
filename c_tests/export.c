// Snapshot, restore, demote and promote, on a cache that has no store of its own.
#include "harness.h"

#include <fcntl.h>
#include <math.h>

#define BLOCK 4
#define PAGES 8
#define PAGE (2 * MIB)
#define ELEMENTS (PAGE / sizeof(float))

static kvloft_store *store;
static kvloft_cache *cache;
static kvloft_pool *pool;
static float *memory;
static unsigned char *buffer;
static const uint32_t tokens[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, low[] = {2, 0, 1}, high[] = {5, 7, 6};

static kvloft_pool *pool_over(kvloft_region region) {
    kvloft_plane plane = {.page_stride = PAGE, .run_bytes = PAGE, .element = KVLOFT_ELEMENT_F32};
    kvloft_pool *made;
    region.struct_size = sizeof region;
    region.size = PAGES * PAGE;
    OK(kvloft_store_register(store, &region, &plane.region));
    OK(kvloft_pool_new(store, &plane, 1, sizeof plane, PAGES, &made));
    return made;
}

static kvloft_status try_step(kvloft_sequence *sequence, uint32_t kind, size_t first, size_t count) {
    const kvloft_step step = {
        .struct_size = sizeof step, .kind = kind, .first_token = first, .n_tokens = count};
    return kvloft_sequence_advance(sequence, &step);
}

static kvloft_sequence *sequence_of(size_t computed) {
    kvloft_sequence *sequence;
    OK(kvloft_sequence_new(cache, tokens, COUNT(tokens), NULL, &sequence));
    if (computed) OK(try_step(sequence, KVLOFT_STEP_PREFILL, 0, computed));
    return sequence;
}

static kvloft_space_state state_of(kvloft_sequence *sequence) {
    kvloft_space_state state = {.struct_size = sizeof state};
    OK(kvloft_sequence_state(sequence, 0, &state));
    return state;
}

static kvloft_export_info size_up(kvloft_export_request *request) {
    kvloft_export_info info = {.struct_size = sizeof info};
    OK(kvloft_export_size(cache, request, &info));
    request->generation = info.generation;
    request->buffer = buffer;
    request->buffer_size = info.size;
    return info;
}

static kvloft_export_request export_of(kvloft_sequence *sequence, uint32_t action, uint32_t encoding) {
    return (kvloft_export_request){.struct_size = sizeof(kvloft_export_request),
                                   .timeout_ms = 60000,
                                   .sequence = sequence,
                                   .action = action,
                                   .encoding = encoding,
                                   .pool = pool,
                                   .pages = low,
                                   .n_pages = 3};
}

static kvloft_import_request import_of(kvloft_sequence *sequence, uint32_t action) {
    return (kvloft_import_request){.struct_size = sizeof(kvloft_import_request),
                                   .timeout_ms = 60000,
                                   .sequence = sequence,
                                   .action = action,
                                   .pool = pool,
                                   .pages = high,
                                   .n_pages = 3,
                                   .buffer = buffer,
                                   .buffer_size = 4 * PAGE};
}

static void clear_high_pages(void) { memset(memory + 5 * ELEMENTS, 0, 3 * PAGE); }

static bool is_zero(const void *data, size_t size) {
    return !*(const char *)data && memcmp(data, (const char *)data + 1, size - 1) == 0;
}

static bool high_pages_are_within(float bound) {
    for (size_t index = 0; index < 3; index++)
        for (size_t at = 0; at < ELEMENTS; at++)
            if (!(fabsf(memory[high[index] * ELEMENTS + at] - memory[low[index] * ELEMENTS + at]) <= bound))
                return false;
    return true;
}

static void a_snapshot_restores_into_a_fresh_sequence(void) {
    kvloft_sequence *sequence = sequence_of(10), *fresh = sequence_of(0);
    kvloft_export_request request = export_of(sequence, KVLOFT_EXPORT_SNAPSHOT, KVLOFT_ENCODING_LOSSLESS);
    kvloft_export_info sized = size_up(&request), read = {.struct_size = sizeof read};
    const kvloft_space_state before = state_of(sequence);
    CHECK(sized.size == KVLOFT_ENVELOPE_BYTES + 3 * PAGE && sized.generation == before.generation);
    CHECK(sized.end_token == 10 && sized.n_pages == 3 && sized.state_size == 3 * PAGE && !sized.tainted);
    CHECK(memcmp(&sized.provenance, &before.provenance, sizeof sized.provenance) == 0);
    kvloft_op *op;
    OK(kvloft_export(cache, &request, &op));
    kvloft_op_state done = finish(op);
    CHECK(done.status == KVLOFT_OK && done.bytes_moved == sized.size && done.bytes_total == sized.size);
    OK(kvloft_export_describe(buffer, KVLOFT_ENVELOPE_BYTES, &read));
    sized.generation = 0;
    CHECK(memcmp(&read, &sized, sizeof read) == 0);

    const kvloft_import_request import = import_of(fresh, KVLOFT_IMPORT_RESTORE);
    buffer[sized.size - 1] ^= 1;
    OK(kvloft_import(cache, &import, &op));
    done = finish(op);
    CHECK(done.status == KVLOFT_ERROR_DAMAGED && strstr(kvloft_last_error(), "payload") &&
          done.bytes_moved == 0);
    CHECK(state_of(fresh).valid_tokens == 0 && is_zero(memory + 5 * ELEMENTS, 3 * PAGE));
    buffer[sized.size - 1] ^= 1;
    OK(kvloft_import(cache, &import, &op));
    done = finish(op);
    CHECK(done.status == KVLOFT_OK && done.bytes_moved == 3 * PAGE && done.bytes_total == 3 * PAGE);
    CHECK(state_of(fresh).valid_tokens == 10 && high_pages_are_within(0));
    OK(try_step(fresh, KVLOFT_STEP_DECODE, 10, 1));
    OK(kvloft_sequence_free(sequence));
    OK(kvloft_sequence_free(fresh));
}

static void a_lossy_demote_comes_back_tainted(uint32_t encoding, size_t group_bytes, float bound) {
    kvloft_sequence *sequence = sequence_of(11);
    kvloft_export_request request = export_of(sequence, KVLOFT_EXPORT_DEMOTE, encoding);
    const kvloft_export_info sized = size_up(&request);
    CHECK(sized.size == KVLOFT_ENVELOPE_BYTES + 3 * ELEMENTS / 32 * group_bytes && sized.tainted);
    OK(kvloft_export(cache, &request, NULL));
    CHECK(state_of(sequence).demoted_tokens == 11 && !state_of(sequence).tainted);
    kvloft_import_request import = import_of(sequence, KVLOFT_IMPORT_PROMOTE);
    import.end_token = 8;
    FAILS(kvloft_import(cache, &import, NULL), MISMATCH, "range is 0..11");
    import.end_token = 11;
    clear_high_pages();
    OK(kvloft_import(cache, &import, NULL));
    CHECK(state_of(sequence).demoted_tokens == 0 && state_of(sequence).tainted);
    CHECK(high_pages_are_within(bound) && !high_pages_are_within(bound / 2));
    OK(kvloft_sequence_free(sequence));
}

// Engines often set these modes for speed.
static void a_thread_that_flushes_subnormals_gets_the_same_bytes(void) {
#ifdef __x86_64__
    const unsigned ordinary = __builtin_ia32_stmxcsr(), flushing = ordinary | 0x8040;
    static const uint32_t tiny = 3, back = 4;
    uint64_t seed = 2;
    for (uint32_t at = 0; at < ELEMENTS; at++) {
        const uint32_t bits = (uint32_t)next_random(&seed) >> (2 + at / 32 % 30);
        memcpy(memory + tiny * ELEMENTS + at, &bits, 4);
    }
    kvloft_sequence *sequence = sequence_of(4);
    kvloft_digest exported[2], imported[2];
    for (int flushes = 0; flushes < 2; flushes++) {
        kvloft_export_request request = export_of(sequence, KVLOFT_EXPORT_DEMOTE, KVLOFT_ENCODING_Q8);
        kvloft_import_request import = import_of(sequence, KVLOFT_IMPORT_PROMOTE);
        request.pages = &tiny, import.pages = &back, request.n_pages = import.n_pages = 1;
        const size_t payload = size_up(&request).size - KVLOFT_ENVELOPE_BYTES;
        __builtin_ia32_ldmxcsr(flushes ? flushing : ordinary);
        OK(kvloft_export(cache, &request, NULL));
        OK(kvloft_import(cache, &import, NULL));
        __builtin_ia32_ldmxcsr(ordinary);
        OK(kvloft_digest_bytes(buffer + KVLOFT_ENVELOPE_BYTES, payload, &exported[flushes]));
        OK(kvloft_digest_bytes(memory + back * ELEMENTS, PAGE, &imported[flushes]));
    }
    CHECK(memcmp(exported, exported + 1, sizeof *exported) == 0 &&
          memcmp(imported, imported + 1, sizeof *imported) == 0);
    OK(kvloft_sequence_free(sequence));
#endif
}

static void bad_requests_write_nothing(void) {
    kvloft_sequence *sequence = sequence_of(10);
    kvloft_export_request good = export_of(sequence, KVLOFT_EXPORT_DEMOTE, KVLOFT_ENCODING_LOSSLESS), bad;
    kvloft_op *op;
    size_up(&good);
    memset(buffer, 0, good.buffer_size);
#define REFUSED(change, code, cause) \
    (bad = good, change, FAILS(kvloft_export(cache, &bad, &op), code, cause), CHECK(!op))
    REFUSED(bad.generation++, STALE, "generation");
    REFUSED(bad.buffer_size--, INVALID, "the buffer has");
    REFUSED(bad.buffer = NULL, INVALID, "buffer is NULL");
    REFUSED(bad.buffer = memory + 2 * ELEMENTS + 1, INVALID, "overlaps the state");
    REFUSED(bad.action = 2, INVALID, "no KVLOFT_EXPORT_");
    REFUSED(bad.encoding = 3, INVALID, "no KVLOFT_ENCODING_");
    REFUSED(bad.sequence = NULL, INVALID, "sequence is NULL");
    REFUSED(bad.pool = NULL, INVALID, "pool is NULL");
    REFUSED(bad.n_pages = 2, INVALID, "lie in 3 blocks");
    REFUSED(bad.state_size = 1, INVALID, "both pages and opaque state");
    REFUSED(bad.shard = 1, INVALID, "shard is 1");
    REFUSED(bad.end_token = 11, INVALID, "has state for tokens 0 to 10");
    REFUSED((bad.first_token = 1, bad.end_token = 10), INVALID, "does not begin a block");
    REFUSED((bad.first_token = 8, bad.end_token = 4), INVALID, "no range");
    OK(try_step(sequence, KVLOFT_STEP_BEGIN, 0, 0));
    REFUSED((void)0, BUSY, "step in progress");
    CHECK(is_zero(buffer, good.buffer_size) && state_of(sequence).demoted_tokens == 0);
    kvloft_export_info info = {.struct_size = sizeof info};
    FAILS(kvloft_export_describe(buffer, good.buffer_size, &info), DAMAGED,
          "do not begin as a kvloft export");
    FAILS(kvloft_export_describe(NULL, 0, &info), DAMAGED, "cut short");
    OK(kvloft_sequence_free(sequence));
}

// More operations than the queue holds, whose handles all stay open.
static void finished_operations_leave_the_queue(void) {
    static kvloft_op *ops[4200];
    kvloft_sequence *sequence = sequence_of(3);
    char state[] = "recurrent", back[sizeof state];
    kvloft_export_request request = {
        .struct_size = sizeof request, .sequence = sequence, .state = state, .state_size = sizeof state};
    kvloft_op_state done = {.struct_size = sizeof done};
    size_up(&request);
    for (size_t index = 0; index < COUNT(ops); index++) {
        OK(kvloft_export(cache, &request, &ops[index]));
        OK(kvloft_op_wait(ops[index], 60000, &done));
        CHECK(done.retired && done.status == KVLOFT_OK);
    }
    for (size_t index = 0; index < COUNT(ops); index++) OK(kvloft_op_free(ops[index]));
    const kvloft_import_request import = {.struct_size = sizeof import,
                                          .sequence = sequence,
                                          .state = back,
                                          .state_size = sizeof back,
                                          .buffer = buffer,
                                          .buffer_size = request.buffer_size};
    OK(kvloft_import(cache, &import, NULL));
    CHECK(strcmp(back, state) == 0);
    request.encoding = KVLOFT_ENCODING_Q8;
    FAILS(kvloft_export(cache, &request, NULL), UNSUPPORTED, "opaque bytes");
    OK(kvloft_sequence_free(sequence));
}

static void a_cancelled_import_is_all_or_nothing(void) {
    kvloft_sequence *sequence = sequence_of(10);
    kvloft_export_request request = export_of(sequence, KVLOFT_EXPORT_SNAPSHOT, KVLOFT_ENCODING_LOSSLESS);
    size_up(&request);
    OK(kvloft_export(cache, &request, NULL));
    OK(kvloft_sequence_free(sequence));
    // Odd rounds cancel at once, and even ones when the write has begun.
    int cancelled = 0, busy = 0;
    for (int round = 0; round < 8 || !cancelled || !busy; round++) {
        kvloft_sequence *fresh = sequence_of(0), *fork;
        const kvloft_import_request import = import_of(fresh, KVLOFT_IMPORT_RESTORE);
        kvloft_op_state state = {.struct_size = sizeof state};
        kvloft_op *op;
        clear_high_pages();
        OK(kvloft_import(cache, &import, &op));
        if (kvloft_sequence_fork(fresh, &fork) == KVLOFT_ERROR_BUSY) busy++;
        else OK(kvloft_sequence_free(fork));
        while (round % 2 == 0 && !state.done && !state.bytes_moved) OK(kvloft_op_wait(op, 0, &state));
        OK(kvloft_op_cancel(op));
        state = finish(op);
        if (state.status == KVLOFT_ERROR_CANCELLED) {
            CHECK(round % 2 == 1 && state.bytes_moved == 0 && state_of(fresh).valid_tokens == 0);
            CHECK(is_zero(memory + 5 * ELEMENTS, 3 * PAGE));
            cancelled++;
        } else {
            CHECK(state.status == KVLOFT_OK && state_of(fresh).valid_tokens == 10 &&
                  high_pages_are_within(0));
        }
        OK(kvloft_sequence_free(fresh));
        CHECK(round < 1000);
    }
}

static void a_failed_write_leaves_no_claim_on_the_state(const char *directory) {
    char path[4096];
    snprintf(path, sizeof path, "%s/pages", directory);
    CHECK(ftruncate(open(path, O_RDWR | O_CREAT, 0600), PAGES * PAGE) == 0);
    kvloft_pool *read_only =
        pool_over((kvloft_region){.memory_type = KVLOFT_MEMORY_FILE, .device_id = open(path, O_RDONLY)});
    kvloft_sequence *sequence = sequence_of(10);
    kvloft_export_request request = export_of(sequence, KVLOFT_EXPORT_DEMOTE, KVLOFT_ENCODING_LOSSLESS);
    size_up(&request);
    OK(kvloft_export(cache, &request, NULL));
    kvloft_import_request import = import_of(sequence, KVLOFT_IMPORT_PROMOTE);
    import.pool = read_only;
    FAILS(kvloft_import(cache, &import, NULL), IO, "write the pool's file");
    CHECK(state_of(sequence).demoted_tokens == 10);
    import.action = KVLOFT_IMPORT_RESTORE;
    FAILS(kvloft_import(cache, &import, NULL), IO, "write the pool's file");
    CHECK(state_of(sequence).valid_tokens == 0);
    OK(kvloft_sequence_free(sequence));
    OK(kvloft_pool_free(read_only));
}

static void resident_pages_are_not_overwritten(void) {
    kvloft_sequence *sequence = sequence_of(10), *fresh = sequence_of(0);
    kvloft_export_request request = export_of(sequence, KVLOFT_EXPORT_SNAPSHOT, KVLOFT_ENCODING_LOSSLESS);
    size_up(&request);
    OK(kvloft_export(cache, &request, NULL));
    uint32_t freed;
    const kvloft_publish_request publish = {.struct_size = sizeof publish,
                                            .sequence = sequence,
                                            .pages = high,
                                            .n_pages = 1,
                                            .out_freed = &freed};
    kvloft_publish_result result = {.struct_size = sizeof result};
    OK(kvloft_cache_publish(cache, &publish, &result, NULL));
    const kvloft_import_request import = import_of(fresh, KVLOFT_IMPORT_RESTORE);
    CHECK(kvloft_import(cache, &import, NULL) != KVLOFT_OK && strstr(kvloft_last_error(), "resident"));
    OK(kvloft_sequence_free(sequence));
    OK(kvloft_sequence_free(fresh));
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    store = connect_to(argv[1], "kv?size=1MiB");
    memory = calloc(PAGES, PAGE);
    buffer = calloc(4, PAGE);
    uint64_t seed = 1;
    for (size_t at = 0; at < 3 * ELEMENTS; at++) memory[at] = (float)(next_random(&seed) % 2001) / 1000 - 1;
    pool = pool_over((kvloft_region){.memory_type = KVLOFT_MEMORY_HOST, .data = memory});
    const kvloft_field identity = {"weights", "test", 4};
    const kvloft_resident_options resident = {.struct_size = sizeof resident, .pool = pool};
    const kvloft_cache_options options = {
        .struct_size = sizeof options, .block_tokens = BLOCK, .resident = &resident};
    OK(kvloft_cache_open(&identity, 1, &options, &cache));

    a_snapshot_restores_into_a_fresh_sequence();
    a_lossy_demote_comes_back_tainted(KVLOFT_ENCODING_Q8, 36, 1.001f / 254);
    a_lossy_demote_comes_back_tainted(KVLOFT_ENCODING_Q4, 20, 1.001f / 14);
    a_thread_that_flushes_subnormals_gets_the_same_bytes();
    bad_requests_write_nothing();
    finished_operations_leave_the_queue();
    a_cancelled_import_is_all_or_nothing();
    a_failed_write_leaves_no_claim_on_the_state(argv[2]);
    resident_pages_are_not_overwritten();

    OK(kvloft_cache_close(cache));
    OK(kvloft_pool_free(pool));
    OK(kvloft_store_close(store, 0));
    return 0;
}
