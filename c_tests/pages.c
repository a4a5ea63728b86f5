// Saves and loads of strided pages on every back end, and on a stack of memory over disk.
#include "harness.h"

#include <fcntl.h>

#define PAGES 12
#define LAYERS 3
#define RUN 512
#define RUNS 96
#define PART ((uint64_t)RUNS * RUN)
#define PAGE (LAYERS * 2 * PART)

// The same blocks as whole pages, as short runs of [run][page], and as whole pages in a file.
enum { WHOLE, STRIDED, FILED, LAYOUTS };

typedef struct {
    kvloft_store *store;
    kvloft_cache *cache;
    kvloft_sequence *sequence;
    char *memory[FILED];
    FILE *file;
    kvloft_pool *pools[LAYOUTS];
} Engine;

static const uint32_t pages[PAGES] = {7, 2, 11, 0, 5, 9, 1, 10, 3, 8, 6, 4};

static uint64_t place_of(int layout, uint32_t page, uint64_t run) {
    return layout == STRIDED ? (run * PAGES + page) * RUN : page * PAGE + run * RUN;
}

static Engine open_engine(kvloft_store *store) {
    Engine e = {.store = store, .memory = {malloc(PAGES * PAGE), malloc(PAGES * PAGE)}, .file = tmpfile()};
    CHECK(ftruncate(fileno(e.file), PAGES * PAGE) == 0);
    for (int layout = 0; layout < LAYOUTS; layout++) {
        kvloft_region region = {.struct_size = sizeof region, .size = PAGES * PAGE};
        if (layout == FILED) region.memory_type = KVLOFT_MEMORY_FILE, region.device_id = fileno(e.file);
        else region.data = e.memory[layout];
        uint64_t id;
        OK(kvloft_store_register(store, &region, &id));
        kvloft_plane planes[2 * LAYERS];
        for (uint32_t part = 0; part < COUNT(planes); part++)
            planes[part] = (kvloft_plane){id,
                                          place_of(layout, 0, part * RUNS),
                                          place_of(layout, 1, 0),
                                          RUN,
                                          {{RUNS, place_of(layout, 0, 1)}},
                                          1,
                                          part / 2,
                                          0};
        OK(kvloft_pool_new(store, planes, COUNT(planes), sizeof *planes, PAGES, &e.pools[layout]));
    }
    static const uint32_t tokens[PAGES + 1];
    kvloft_cache_options options = {.struct_size = sizeof options, .block_tokens = 1, .store = store};
    OK(kvloft_cache_open(&(kvloft_field){"weights", "pages", 5}, 1, &options, &e.cache));
    OK(kvloft_sequence_new(e.cache, tokens, COUNT(tokens), NULL, &e.sequence));
    return e;
}

static void close_engine(Engine e) {
    for (int layout = 0; layout < LAYOUTS; layout++) OK(kvloft_pool_free(e.pools[layout]));
    OK(kvloft_sequence_free(e.sequence) | kvloft_cache_close(e.cache) | kvloft_store_close(e.store, 60000));
    free(e.memory[WHOLE]), free(e.memory[STRIDED]), fclose(e.file);
}

// Gives block `i` the bytes that follow from `seed + i`.
static void write_blocks(Engine e, int layout, uint64_t seed) {
    for (uint32_t block = 0; block < PAGES; block++) {
        char *bytes = filled(PAGE, seed + block);
        if (layout == FILED) CHECK(pwrite(fileno(e.file), bytes, PAGE, pages[block] * PAGE) == PAGE);
        for (uint64_t run = 0; layout != FILED && run < PAGE / RUN; run++)
            memcpy(e.memory[layout] + place_of(layout, pages[block], run), bytes + run * RUN, RUN);
        free(bytes);
    }
}

static bool has_block(Engine e, int layout, uint32_t block, uint64_t seed) {
    static char bytes[PAGE];
    if (layout == FILED) CHECK(pread(fileno(e.file), bytes, PAGE, pages[block] * PAGE) == PAGE);
    for (uint64_t run = 0; layout != FILED && run < PAGE / RUN; run++)
        memcpy(bytes + run * RUN, e.memory[layout] + place_of(layout, pages[block], run), RUN);
    return holds(bytes, PAGE, seed + block);
}

static kvloft_transfer_result save(Engine e, int layout, size_t n_pages) {
    kvloft_save_request request = {.struct_size = sizeof request,
                                   .timeout_ms = 60000,
                                   .pool = e.pools[layout],
                                   .pages = pages,
                                   .n_pages = n_pages,
                                   .sequence = e.sequence};
    kvloft_transfer_result result = {.struct_size = sizeof result};
    kvloft_op *op;
    OK(kvloft_cache_save(e.cache, &request, &result, &op));
    OK(finish(op).status);
    OK(kvloft_store_flush(e.store, 60000));
    return result;
}

// Loads the whole match over other bytes. Gives the good blocks, which must be those of `seed`.
static uint32_t load(Engine e, int layout, bool by_layers, uint64_t seed) {
    write_blocks(e, layout, ~seed << 8);
    kvloft_match_request wanted = {.struct_size = sizeof wanted, .sequence = e.sequence, .timeout_ms = 60000};
    kvloft_match_result match = {.struct_size = sizeof match};
    OK(kvloft_cache_acquire(e.cache, &wanted, &match, NULL));
    if (match.n_parts == 0) return 0;
    kvloft_load_request request = {
        sizeof request, 60000, e.pools[layout], pages, match.n_parts, match.lease, 0, NULL};
    kvloft_transfer_result result = {.struct_size = sizeof result};
    kvloft_layers *layers = NULL;
    kvloft_op *op;
    OK(kvloft_cache_load(e.cache, &request, &result, by_layers ? &layers : NULL, &op));
    OK(kvloft_lease_release(e.cache, match.lease));
    OK(finish(op).status | kvloft_layers_free(layers));
    for (uint32_t block = 0; block < result.n_good; block++) CHECK(has_block(e, layout, block, seed));
    OK(kvloft_store_flush(e.store, 60000));
    return result.n_good;
}

static void every_layout_loads_what_any_saved(Engine e) {
    for (int from = 0; from < LAYOUTS; from++) {
        purge_prefix(e.store, "kv1/");
        write_blocks(e, from, 100 * from);
        CHECK(save(e, from, 5).n_copied == 5);
        const kvloft_transfer_result rest = save(e, from, PAGES);
        CHECK(rest.n_good == PAGES && rest.n_copied == PAGES - 5);
        for (int to = 0; to < 2 * LAYOUTS; to++) CHECK(load(e, to / 2, to % 2, 100 * from) == PAGES);
    }
    purge_prefix(e.store, "kv1/");
}

// The memory tier has room for half of the chain.
static void a_chain_spans_two_directories(const char *memory, const char *disk) {
    char rest[4096];
    snprintf(rest, sizeof rest, "fast?size=2M;%s/slow?size=16M", disk);
    const Engine e = open_engine(connect_to(memory, rest));
    kvloft_store *fast = connect_to(memory, "fast");
    every_layout_loads_what_any_saved(e);

    write_blocks(e, STRIDED, 7);
    CHECK(save(e, STRIDED, PAGES).n_good == PAGES && tier_stats(e.store, 1).objects == PAGES);
    CHECK(save(e, STRIDED, PAGES).n_good == PAGES);
    const uint64_t near = purge_prefix(fast, "");
    CHECK(near > 0 && near < PAGES && load(e, STRIDED, true, 7) == PAGES && stats_of(fast).objects > 0);

    snprintf(rest, sizeof rest, "%s/fast/kvloft.arena", memory);
    const int arena = open(rest, O_WRONLY);
    char *zeros = calloc(1, MIB);
    CHECK(write(arena, zeros, MIB) == MIB && close(arena) == 0);
    free(zeros);
    // Each load drops a damaged copy, and the disk's takes its place.
    for (int loads = 1; load(e, WHOLE, false, 7) < PAGES; loads++) CHECK(loads <= PAGES);
    OK(kvloft_store_close(fast, 0));
    close_engine(e);
}

int main(int argc, char **argv) {
    for (int arg = 1; arg < argc; arg++) {
        const Engine e = open_engine(connect_to_argument(argv[arg]));
        every_layout_loads_what_any_saved(e);
        close_engine(e);
    }
    if (argc == 3) a_chain_spans_two_directories(argv[1], argv[2]);
    return 0;
}
