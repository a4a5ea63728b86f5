// Pools over host memory and files: refusals, views, NIXL lists, copies, saves and loads.
#include "harness.h"

#include <fcntl.h>

#define PAGES 8
#define LAYERS 3
#define PART ((uint64_t)48 * KIB)
#define PAGE (LAYERS * 2 * PART)

static kvloft_store *store;
// A tensor of [part][page] for each layer, and a file of whole pages that start after a header.
static char *memory;
static int file;
static uint64_t memory_region, file_region;
static kvloft_pool *layered, *filed;

static kvloft_status try_region(kvloft_region region, uint64_t *out_id) {
    region.struct_size = sizeof region;
    return kvloft_store_register(store, &region, out_id);
}

static kvloft_shape shape_of(uint32_t order, const kvloft_tensor *tensors, size_t n_tensors) {
    return (kvloft_shape){sizeof(kvloft_shape), order, tensors, n_tensors, PAGES, LAYERS, 2,
                          KVLOFT_ELEMENT_F16,   PART,  0};
}

static kvloft_view *view_of(kvloft_pool *pool, uint32_t page, uint32_t layer, uint32_t access) {
    kvloft_view *view;
    OK(kvloft_pool_view(pool, &page, 1, layer, access, &view));
    return view;
}

static char *part_of(uint32_t page, uint64_t index) { return memory + (index * PAGES + page) * PART; }

static bool pages_are_equal(uint32_t one, uint32_t other) {
    for (uint64_t index = 0; index < 2 * LAYERS; index++)
        if (memcmp(part_of(one, index), part_of(other, index), PART) != 0) return false;
    return true;
}

static void make_pools(const char *directory) {
    char path[4096];
    snprintf(path, sizeof path, "%s/pages", directory);
    file = open(path, O_RDWR | O_CREAT, 0600);
    CHECK(ftruncate(file, 4096 + PAGES * PAGE) == 0);
    memory = filled(PAGES * PAGE, 1);
    OK(try_region((kvloft_region){.memory_type = KVLOFT_MEMORY_PINNED, .data = memory, .size = PAGES * PAGE},
                  &memory_region));
    kvloft_region in_file = {
        .memory_type = KVLOFT_MEMORY_FILE, .size = PAGES * PAGE, .device_id = file, .file_offset = 4096};
    OK(try_region(in_file, &file_region));

    kvloft_tensor tensors[LAYERS], whole = {file_region, 0};
    for (int layer = 0; layer < LAYERS; layer++)
        tensors[layer] = (kvloft_tensor){memory_region, layer * 2 * PAGES * PART};
    kvloft_shape shape = shape_of(KVLOFT_ORDER_LAYER_PART_PAGE, tensors, LAYERS);
    OK(kvloft_pool_from_shape(store, &shape, &layered));
    shape = shape_of(KVLOFT_ORDER_CONTIGUOUS, &whole, 1);
    OK(kvloft_pool_from_shape(store, &shape, &filed));

    uint64_t id;
    in_file.file_offset++;
    FAILS(try_region(in_file, &id), INVALID, "outside a file");
    in_file.device_id = open(path, O_RDWR | O_APPEND);
    FAILS(try_region(in_file, &id), INVALID, "O_APPEND");
    in_file.device_id = open(directory, O_RDONLY);
    FAILS(try_region(in_file, &id), INVALID, "not a regular file");
    close(in_file.device_id);
    FAILS(try_region(in_file, &id), IO, "descriptor");
    in_file.data = memory;
    FAILS(try_region(in_file, &id), INVALID, "file_offset");
    FAILS(try_region((kvloft_region){.memory_type = 9, .data = memory, .size = 1}, &id), INVALID,
          "unknown storage type");
    // With no GPU there is no driver, and with one this is not its memory.
    CHECK(try_region((kvloft_region){.memory_type = KVLOFT_MEMORY_CUDA, .data = memory, .size = 1}, &id) !=
          KVLOFT_OK);
    CHECK(strstr(kvloft_last_error(), "CUDA"));

    kvloft_segment segment = {.region = file_region, .size = 8};
    kvloft_item item = {.name = "n", .segments = &segment, .n_segments = 1};
    FAILS(kvloft_store_batch_put(store, &item, 1, sizeof item, 0, NULL), INVALID, "only pools");
}

// Makes and frees a pool of a good plane and this one.
static kvloft_status try_plane(kvloft_plane plane) {
    kvloft_plane planes[] = {{.region = memory_region, .page_stride = 64, .run_bytes = 8}, plane};
    kvloft_pool *pool = (kvloft_pool *)1;
    if (!plane.region) planes[1].region = memory_region;
    if (!plane.page_stride) planes[1].page_stride = 64;
    kvloft_status status = kvloft_pool_new(store, planes, 2, sizeof plane, PAGES, &pool);
    CHECK((status == KVLOFT_OK) == (pool != NULL));
    OK(kvloft_pool_free(pool));
    return status;
}

#define PLANE(...) try_plane((kvloft_plane){__VA_ARGS__})

static void bad_layouts_are_refused_by_name(void) {
    OK(PLANE(.offset = 8, .run_bytes = 56, .layer = 1, .element = KVLOFT_ELEMENT_F32));
    FAILS(PLANE(.offset = 8, .run_bytes = 57), INVALID, "planes 0 and 1 overlap");
    FAILS(PLANE(.offset = 4096, .run_bytes = 65), INVALID, "plane 1 overlaps itself");
    FAILS(PLANE(.offset = 8, .run_bytes = 8, .axes = {{2, 0}}, .n_axes = 1), INVALID, "overlaps itself");
    FAILS(PLANE(.offset = PAGES * PAGE - 7 * 64, .run_bytes = 1), INVALID, "outside a region");
    FAILS(PLANE(.offset = UINT64_MAX, .run_bytes = 1), INVALID, "outside a region");
    FAILS(PLANE(.page_stride = UINT64_MAX / 2, .run_bytes = 1), INVALID,
          "plane 1: its counts and strides overflow");
    FAILS(PLANE(.run_bytes = 2, .axes = {{UINT64_MAX, 0}}, .n_axes = 1), INVALID, "overflow");
    FAILS(PLANE(.offset = 9, .run_bytes = 8, .element = KVLOFT_ELEMENT_BF16), INVALID, "misaligned");
    FAILS(PLANE(.offset = 8, .run_bytes = 6, .element = KVLOFT_ELEMENT_F32), INVALID,
          "run_bytes, 6, is misaligned");
    FAILS(PLANE(.offset = 512, .page_stride = 63, .run_bytes = 2, .element = KVLOFT_ELEMENT_F16), INVALID,
          "misaligned");
    FAILS(PLANE(.offset = 8), INVALID, "run_bytes is 0");
    FAILS(PLANE(.offset = 8, .run_bytes = 8, .n_axes = 1), INVALID, "count of 0");
    FAILS(PLANE(.offset = 8, .run_bytes = 8, .n_axes = 5), LIMIT, "n_axes");
    FAILS(PLANE(.offset = 8, .run_bytes = 8, .layer = 2), INVALID, "layers must come in order");
    FAILS(PLANE(.offset = 8, .run_bytes = 8, .element = 4), INVALID, "KVLOFT_ELEMENT");
    FAILS(PLANE(.region = UINT64_MAX, .run_bytes = 8), STALE, "not registered");

    kvloft_pool *pool;
    kvloft_plane plane = {.region = memory_region, .run_bytes = 1};
    FAILS(kvloft_pool_new(store, NULL, 0, 0, PAGES, &pool), INVALID, "no planes");
    FAILS(kvloft_pool_new(store, &plane, SIZE_MAX, sizeof plane, PAGES, &pool), LIMIT, "planes");
    FAILS(kvloft_pool_new(store, &plane, 1, sizeof plane, 0, &pool), INVALID, "n_pages");
    FAILS(kvloft_pool_new(NULL, &plane, 1, sizeof plane, 1, &pool), INVALID, "store is NULL");

    kvloft_tensor tensor = {memory_region, 2};
    kvloft_shape shape = shape_of(KVLOFT_ORDER_LAYER_PAGE_PART, &tensor, 1);
    FAILS(kvloft_pool_from_shape(store, &shape, &pool), INVALID, "1 tensors, and this order has 3");
    shape.order = KVLOFT_ORDER_CONTIGUOUS;
    FAILS(kvloft_pool_from_shape(store, &shape, &pool), INVALID, "outside a region");
    shape.part_bytes = UINT64_MAX / 2;
    FAILS(kvloft_pool_from_shape(store, &shape, &pool), INVALID, "overflow");
    shape.alignment = 4;
    FAILS(kvloft_pool_from_shape(store, &shape, &pool), INVALID, "tensor 0 is misaligned");
    shape.n_layers = UINT32_MAX;
    FAILS(kvloft_pool_from_shape(store, &shape, &pool), LIMIT, "planes");
    shape.order = 3;
    FAILS(kvloft_pool_from_shape(store, &shape, &pool), INVALID, "KVLOFT_ORDER");
}

static void views_give_addresses_or_offsets(void) {
    kvloft_span spans[2];
    size_t count;
    kvloft_view *block = view_of(layered, 5, KVLOFT_ALL_LAYERS, KVLOFT_VIEW_READ_ONLY);
    kvloft_view *layer = view_of(layered, 5, 1, KVLOFT_VIEW_READ_ONLY), *other;
    OK(kvloft_view_spans(block, spans, 1, &count));
    CHECK(count == 2 * LAYERS && spans[0].data == part_of(5, 0) && spans[0].size == PART);
    OK(kvloft_view_spans(layer, spans, 2, &count));
    CHECK(count == 2 && spans[1].data == part_of(5, 3) && spans[1].file_offset == KVLOFT_NOT_A_FILE);
    CHECK(spans[1].memory_type == KVLOFT_MEMORY_PINNED && spans[1].device_id == 0);

    const uint32_t pages[] = {4, 5, 4, PAGES};
    FAILS(kvloft_pool_view(layered, pages, 2, 0, KVLOFT_VIEW_WRITABLE, &other), BUSY, "page 5 is busy");
    OK(kvloft_view_release(block));
    OK(kvloft_view_release(layer));
    FAILS(kvloft_pool_view(layered, pages, 3, 0, KVLOFT_VIEW_WRITABLE, &other), INVALID,
          "page 4 is listed twice");
    FAILS(kvloft_pool_view(layered, pages, 4, 0, KVLOFT_VIEW_READ_ONLY, &other), INVALID,
          "page 8 is outside");
    FAILS(kvloft_pool_view(layered, pages, 1, LAYERS, KVLOFT_VIEW_WRITABLE, &other), INVALID, "layer is 3");
    FAILS(kvloft_pool_view(layered, pages, 1, 0, 2, &other), INVALID, "access");
    FAILS(kvloft_pool_view(layered, pages, SIZE_MAX, 0, 0, &other), LIMIT, "n_pages");
    block = view_of(layered, 4, 0, KVLOFT_VIEW_WRITABLE);
    FAILS(kvloft_pool_view(layered, pages, 1, 2, KVLOFT_VIEW_READ_ONLY, &other), BUSY, "page 4");
    OK(kvloft_view_release(block));

    layer = view_of(filed, 2, 1, KVLOFT_VIEW_WRITABLE);
    OK(kvloft_view_spans(layer, spans, 2, &count));
    CHECK(count == 1 && !spans[0].data && spans[0].file_offset == 4096 + 2 * PAGE + 2 * PART &&
          spans[0].size == 2 * PART);
    CHECK(spans[0].memory_type == KVLOFT_MEMORY_FILE && spans[0].device_id == (uint32_t)file);
    FAILS(kvloft_view_spans(layer, NULL, 1, &count), INVALID, "out_spans is NULL");
    OK(kvloft_view_release(layer));
}

static void nixl_lists_are_cut_alike(void) {
    _Static_assert(sizeof(kvloft_nixl_descriptor) == 24, "NIXL's descriptor");
    kvloft_nixl_descriptor from[2 * LAYERS], to[2 * LAYERS];
    size_t count;
    OK(kvloft_nixl_regions(filed, KVLOFT_NIXL_FILE, to, 1, &count));
    CHECK(count == 1 && to[0].addr == 4096 && to[0].len == PAGES * PAGE && to[0].dev_id == (uint64_t)file);
    OK(kvloft_nixl_regions(filed, KVLOFT_NIXL_DRAM, NULL, 0, &count));
    CHECK(count == 0);
    FAILS(kvloft_nixl_regions(filed, 5, NULL, 0, &count), INVALID, "unknown storage type");

    kvloft_view *source = view_of(layered, 1, KVLOFT_ALL_LAYERS, KVLOFT_VIEW_READ_ONLY);
    kvloft_view *target = view_of(filed, 3, KVLOFT_ALL_LAYERS, KVLOFT_VIEW_WRITABLE);
    kvloft_view *layer = view_of(filed, 4, 0, KVLOFT_VIEW_WRITABLE);
    OK(kvloft_nixl_descriptors(target, KVLOFT_NIXL_FILE, to, 1, &count));
    CHECK(count == 1 && to[0].addr == 4096 + 3 * PAGE && to[0].len == PAGE);
    OK(kvloft_nixl_pairs(source, KVLOFT_NIXL_DRAM, target, KVLOFT_NIXL_FILE, from, to, COUNT(to), &count));
    CHECK(count == COUNT(to));
    for (size_t at = 0; at < count; at++) {
        CHECK(from[at].addr == (uintptr_t)part_of(1, at) && to[at].addr == 4096 + 3 * PAGE + at * PART);
        CHECK(from[at].len == PART && to[at].len == PART);
    }
    FAILS(kvloft_nixl_pairs(target, KVLOFT_NIXL_FILE, source, 0, NULL, NULL, 0, &count), INVALID,
          "read-only");
    FAILS(kvloft_nixl_pairs(source, 0, layer, KVLOFT_NIXL_FILE, NULL, NULL, 0, &count), MISMATCH, "bytes");
    FAILS(kvloft_nixl_pairs(source, 0, target, KVLOFT_NIXL_VRAM, NULL, NULL, 0, &count), INVALID,
          "no bytes go");
    FAILS(kvloft_nixl_pairs(target, 4, target, 4, NULL, NULL, 0, &count), INVALID, "same view");
    OK(kvloft_view_release(source));
    OK(kvloft_view_release(target));
    OK(kvloft_view_release(layer));
}

static void a_remote_pool_is_described_and_never_touched(void) {
    kvloft_region region = {.memory_type = KVLOFT_MEMORY_CUDA,
                            .data = (void *)4096,
                            .size = PAGES * PAGE,
                            .device_id = 7,
                            .flags = 2};
    kvloft_tensor tensor = {0, 0};
    FAILS(try_region(region, &tensor.region), UNSUPPORTED, "flag");
    region.flags = KVLOFT_REGION_REMOTE;
    OK(try_region(region, &tensor.region));
    FAILS(PLANE(.region = tensor.region, .run_bytes = 8), INVALID, "mixes remote and local");

    kvloft_pool *remote;
    kvloft_shape shape = shape_of(KVLOFT_ORDER_CONTIGUOUS, &tensor, 1);
    OK(kvloft_pool_from_shape(store, &shape, &remote));
    kvloft_view *view = view_of(remote, 2, KVLOFT_ALL_LAYERS, KVLOFT_VIEW_READ_ONLY);
    kvloft_nixl_descriptor found;
    size_t count;
    OK(kvloft_nixl_descriptors(view, KVLOFT_NIXL_VRAM, &found, 1, &count));
    CHECK(count == 1 && found.addr == 4096 + 2 * PAGE && found.len == PAGE && found.dev_id == 7);
    OK(kvloft_view_release(view));

    const uint32_t page = 0;
    kvloft_copy_request copy = {sizeof copy, 0, layered, &page, remote, &page, 1, NULL};
    FAILS(kvloft_pool_copy(&copy, NULL), INVALID, "the pool is remote");
    copy.from = remote, copy.to = layered;
    FAILS(kvloft_pool_copy(&copy, NULL), INVALID, "the pool is remote");
    OK(kvloft_pool_free(remote));
}

static void pages_go_through_a_file_and_a_store(void) {
    const uint32_t first[] = {3, 0}, second[] = {7, 1}, third[] = {5, 2}, tokens[] = {1, 2, 3, 4};
    kvloft_op *op;
    kvloft_copy_request copy = {sizeof copy, 0, layered, first, filed, second, 2, NULL};
    OK(kvloft_pool_copy(&copy, &op));
    kvloft_op_state state = finish(op);
    CHECK(state.status == KVLOFT_OK && state.bytes_moved == 2 * PAGE && state.bytes_total == 2 * PAGE);
    copy = (kvloft_copy_request){sizeof copy, 0, layered, first, layered, first, 1, NULL};
    FAILS(kvloft_pool_copy(&copy, NULL), BUSY, "page 3");

    kvloft_cache *cache;
    kvloft_sequence *sequence;
    kvloft_cache_options options = {.struct_size = sizeof options, .block_tokens = 1, .store = store};
    OK(kvloft_cache_open(&(kvloft_field){"weights", "w", 1}, 1, &options, &cache));
    OK(kvloft_sequence_new(cache, tokens, COUNT(tokens), NULL, &sequence));
    kvloft_transfer_result result = {.struct_size = sizeof result};
    kvloft_save_request save = {
        .struct_size = sizeof save, .pool = filed, .pages = second, .n_pages = 2, .sequence = sequence};
    kvloft_view *view = view_of(filed, 1, 2, KVLOFT_VIEW_WRITABLE);
    FAILS(kvloft_cache_save(cache, &save, &result, &op), BUSY, "page 1");
    CHECK(!op);
    OK(kvloft_view_release(view));
    OK(kvloft_cache_save(cache, &save, &result, NULL));
    CHECK(result.n_good == 2 && result.n_copied == 2);
    save.first_block = 3;
    FAILS(kvloft_cache_save(cache, &save, &result, NULL), INVALID, "block is 4");
    CHECK(result.n_good == 0);

    // A third block, of another size than a page.
    kvloft_publish_request odd = {
        .struct_size = sizeof odd, .sequence = sequence, .block = 2, .data = "x", .size = 1};
    OK(kvloft_cache_publish(cache, &odd,
                            &(kvloft_publish_result){.struct_size = sizeof(kvloft_publish_result)}, NULL));
    kvloft_match_request wanted = {.struct_size = sizeof wanted, .sequence = sequence};
    kvloft_match_result match = {.struct_size = sizeof match};
    OK(kvloft_cache_acquire(cache, &wanted, &match, NULL));
    kvloft_layers *layers = (kvloft_layers *)1;
    kvloft_load_request load = {sizeof load, 0, layered, third, 2, match.lease, 1, NULL};
    FAILS(kvloft_cache_load(cache, &load, &result, &layers, NULL), MISMATCH, "part 2 has 1 bytes");
    CHECK(!layers);
    load.first_part = SIZE_MAX;
    FAILS(kvloft_cache_load(cache, &load, &result, NULL, NULL), INVALID, "the lease has 3");
    load = (kvloft_load_request){sizeof load, 0, layered, &second[0], 1, match.lease, 1, NULL};
    OK(kvloft_cache_load(cache, &load, &result, NULL, NULL));
    CHECK(result.n_good == 1 && pages_are_equal(7, 0));

    uint32_t ready;
    load = (kvloft_load_request){sizeof load, 0, layered, third, 2, match.lease, 0, NULL};
    view = view_of(layered, 2, 0, KVLOFT_VIEW_READ_ONLY);
    FAILS(kvloft_cache_load(cache, &load, &result, NULL, NULL), BUSY, "page 2");
    OK(kvloft_view_release(view));
    OK(kvloft_cache_load(cache, &load, &result, &layers, &op));
    OK(kvloft_lease_release(cache, match.lease));
    OK(kvloft_layers_wait(layers, 0, 60000, &ready));
    CHECK(ready && memcmp(part_of(2, 1), part_of(0, 1), PART) == 0);
    OK(kvloft_layers_wait_stream(layers, LAYERS - 1, NULL, 60000, &ready));
    CHECK(ready && pages_are_equal(5, 3) && pages_are_equal(2, 0));
    FAILS(kvloft_layers_wait(layers, LAYERS, 0, &ready), INVALID, "layer is 3");
    OK(kvloft_layers_free(layers));
    CHECK(finish(op).status == KVLOFT_OK && result.n_good == 2);
    FAILS(kvloft_cache_load(cache, &load, &result, NULL, NULL), STALE, "lease");

    CHECK(ftruncate(file, 0) == 0 && purge_prefix(store, "") == 3);
    save.first_block = 0;
    FAILS(kvloft_cache_save(cache, &save, &result, NULL), IO, "the pool's file");
    CHECK(result.n_good == 0 && stats_of(store).objects == 0);
    OK(kvloft_sequence_free(sequence));
    OK(kvloft_cache_close(cache));
}

static void a_view_keeps_its_pool_and_a_pool_its_regions(void) {
    kvloft_view *view = view_of(layered, 0, 0, KVLOFT_VIEW_READ_ONLY);
    OK(kvloft_pool_free(layered));
    FAILS(kvloft_store_unregister(store, memory_region), BUSY, "a pool");
    OK(kvloft_view_release(view));
    OK(kvloft_store_unregister(store, memory_region));
    OK(kvloft_pool_free(filed));
    OK(kvloft_store_unregister(store, file_region));
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    store = connect_to(argv[1], "store?size=8MiB");
    make_pools(argv[2]);
    bad_layouts_are_refused_by_name();
    views_give_addresses_or_offsets();
    nixl_lists_are_cut_alike();
    a_remote_pool_is_described_and_never_touched();
    pages_go_through_a_file_and_a_store();
    a_view_keeps_its_pool_and_a_pool_its_regions();
    OK(kvloft_store_close(store, 0));
    free(memory);
}
