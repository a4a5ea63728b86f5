// Each limit is accepted, and one more is refused by name with 16 MiB of address space to spare.
#include "../faults/aftermath.h"
#include "resident.h"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>

namespace {

using namespace kvloft;
using Bytes = std::vector<uint8_t>;
using Ids = std::vector<uint64_t>;

std::string memory, disk;
// A call that is given this and returns has not read it, so its refusal cannot have taken long.
void *unreadable;

template <class T>
Span<T> unread(size_t count) {
    return {static_cast<T *>(unreadable), count};
}

void limit(int resource, rlim_t most) {
    rlimit limits;
    CHECK(getrlimit(resource, &limits) == 0);
    limits.rlim_cur = std::min(most, limits.rlim_max);
    CHECK(setrlimit(resource, &limits) == 0);
}

struct Cap {
    Cap() { limit(RLIMIT_AS, own_status("VmSize:") * KIB + 16 * MIB); }
    ~Cap() { limit(RLIMIT_AS, RLIM_INFINITY); }
};

#define REFUSED(statement, cause) THROWS((Cap(), statement), LIMIT, cause)

Ids numbered(size_t count) {
    Ids ids(count);
    std::iota(ids.begin(), ids.end(), 1);
    return ids;
}

ResidentCache open(const CacheOptions &given = options(), const ResidentOptions &pages = ResidentOptions(4)) {
    return {identity(), given, pages};
}

void connections() {
    std::string url = memory + "/url?size=256K";
    url.resize(64 * KIB, ' ');
    Store::connect(url, StoreOptions().copy_threads(64));
    REFUSED(Store::connect(url + " "), "URL has more than 65536 bytes");
    REFUSED(Store::connect(url, StoreOptions().copy_threads(65)), "copy_threads is 65");

    std::string tiers;
    for (int tier = 0; tier < 8; tier++) tiers += memory + "/tier" + std::to_string(tier) + "?size=256K;";
    CHECK(Store::connect(tiers).stats().n_tiers == 8);
    REFUSED(Store::connect(tiers + memory + "/ninth"), "9 tiers");

    REFUSED(Store::connect(memory + "/new?size=262143"), "256 KiB to 8 TiB");
    REFUSED(Store::connect(memory + "/new?size=8796093022209"), "256 KiB to 8 TiB");
    REFUSED(Store::connect(memory + "/new?size=8T&objects=268435457"), "objects is 268435457");
    REFUSED(Store::connect(memory + "/new?size=1M&objects=1000"), "at most half");
    THROWS(Store::connect(memory + "/new?size=8T&objects=268435456"), NO_SPACE, "free");

    limit(RLIMIT_NOFILE, RLIM_INFINITY);
    std::vector<Store> handles;
    while (handles.size() < 1024) handles.push_back(Store::connect(url));
    REFUSED(Store::connect(url), "1024 open handles");
    handles.pop_back();
    CHECK(Store::connect(url).stats().handles == 1024);
}

void items() {
    const auto store = Store::connect(memory + "/items?size=16M&objects=2000");
    const auto put = [&](Item item) { return store.put({&item, 1}, 60s), item.outcome; };
    const std::string name(255, 'n'), longer = name + "n";
    Item item(name.c_str(), "x", 1);
    item.metadata_size = 32;
    CHECK(put(item) == KVLOFT_ITEM_DONE);
    item.metadata_size = 33;
    REFUSED(put(item), "metadata_size is 33");
    REFUSED(put(Item(longer.c_str(), "x", 1)), "a name has 256 bytes");
    CHECK((Cap(), put(Item("vast", unreadable, store.stats().capacity_bytes + 1))) == KVLOFT_ITEM_NO_ROOM);

    std::vector<Item> batch(1 << 20, Item(name.c_str()));
    store.exists(batch, 60s);
    CHECK(batch.back().done());
    REFUSED(store.exists(unread<Item>(batch.size() + 1)), "n_items is 1048577");

    const size_t most = 1 << 24;
    auto *const segments = static_cast<kvloft_segment *>(calloc(most, sizeof(kvloft_segment)));
    segments[most - 1] = {item.data, 1, 0, 0};
    Item pieces("pieces");
    pieces.segments = segments, pieces.n_segments = most;
    CHECK(put(pieces) == KVLOFT_ITEM_DONE);
    pieces.segments = unread<kvloft_segment>(0).data(), pieces.n_segments++;
    REFUSED(put(pieces), "n_segments is 16777217");

    const auto join = [&](int member) {
        const std::string own = std::to_string(member);
        Item joining(own.c_str(), "x", 1);
        joining.group = "group";
        return put(joining);
    };
    for (int member = 0; member < 1024; member++) CHECK(join(member) == KVLOFT_ITEM_DONE);
    REFUSED(join(1024), "its group has 1024 objects");
    CHECK(store.stats().objects == 1026);
}

void caches() {
    const auto with_weights = [](const void *value, size_t size) {
        const kvloft_field field{"w", value, size};
        const ResidentOptions pages(4);
        auto raw = options().raw();
        raw.resident = &pages.raw();
        kvloft_cache *cache;
        check(kvloft_cache_open(&field, 1, &raw, &cache));
        return Cache(cache);
    };
    with_weights(Bytes(MIB).data(), MIB - 1);
    REFUSED(with_weights(unreadable, MIB), "identity has more than 1048576 bytes");
    open(options().block_tokens(1 << 20).shards(256), ResidentOptions(4).max_variants(16));
    REFUSED(open(options().block_tokens((1 << 20) + 1)), "block_tokens is 1048577");
    REFUSED(open(options().shards(257)), "257 shards");
    REFUSED(open(options(), ResidentOptions(4).max_variants(17)), "max_variants is 17");
    open(options(), ResidentOptions(1 << 28).max_bytes(4));
    REFUSED(open(options(), ResidentOptions((1 << 28) + 1)), "268435457 pages");

    auto spaces = options();
    for (int space = 0; space < 16; space++) spaces.space(Space(KVLOFT_SPACE_PAGED));
    open(spaces);
    REFUSED(open(spaces.space(Space(KVLOFT_SPACE_PAGED))), "17 spaces");
    const auto window = [](uint32_t blocks) {
        return options().space(Space(KVLOFT_SPACE_WINDOW).window_tokens(blocks * block_tokens + 1));
    };
    open(window(8192));
    REFUSED(open(window(8193)), "has 8193 blocks");
}

void sequences() {
    const auto cache = open();
    const Numbers tokens = prompt("a");
    cache.sequence(tokens, Scope().salt(std::string(64 * KIB, 's')).adapter_name(std::string(4096, 'a')));
    REFUSED(cache.sequence(tokens, Scope().salt(std::string(64 * KIB + 1, 's'))), "salt has more than 65536");
    REFUSED(cache.sequence(tokens, Scope().adapter_name(std::string(4097, 'a'))), "name has more than 4096");

    Scope adapters, media;
    for (int part = 0; part < 1 << 16; part++) adapters.adapter({}, 1), media.media({}, 0, 1);
    cache.sequence(tokens, adapters);
    auto shown = cache.sequence(tokens, media);
    adapters.adapter({}, 1), media.media({}, 0, 1);
    REFUSED(cache.sequence(tokens, adapters), "more than 65536 adapters");
    REFUSED(cache.sequence(tokens, media), "more than 65536 media");
    const kvloft_media later[] = {{{}, tokens.size(), 1}};
    REFUSED(shown.append(tokens, later), "more than 65536 media");

    const size_t most = 1 << 26;
    auto longest = cache.sequence({static_cast<uint32_t *>(calloc(most, 4)), most});
    REFUSED(longest.append({tokens.data(), 1}), "67108865 tokens");
    REFUSED(cache.sequence(unread<uint32_t>(most + 1)), "67108865 tokens");
}

void resident_blocks() {
    const auto cache = open(options().lease_ttl(1h), ResidentOptions(5000));
    const auto with_mask = [&](uint32_t mask) {
        return publish(cache, "a", {mask}, {mask, 0, {}}, Scope().salt(std::to_string(mask))).n_stored;
    };
    for (uint32_t mask = 1; mask <= 4096; mask++) CHECK(with_mask(mask) == 1);
    REFUSED(with_mask(4097), "4096 pairs of class mask and priority");

    const auto sequence = cache.sequence(prompt("a"), Scope().salt("1"));
    std::vector<Lease> leases;
    while (leases.size() < 1 << 20) leases.push_back(cache.acquire(sequence));
    THROWS((Cap(), cache.acquire(sequence)), BUSY, "1048576 leases are live");
    leases.pop_back();
    CHECK(cache.acquire(sequence).tokens() == block_tokens);
}

// The pools describe a peer's memory, so they can be of any size.
void pools() {
    const auto store = Store::connect(memory + "/pools?size=256K");
    const kvloft_tensor start{register_remote(store, KVLOFT_MEMORY_HOST, 0, 4096, 1ull << 62), 0};
    const auto pool_of = [&](Plane plane, uint32_t n_pages) { return Pool(store, {&plane, 1}, n_pages); };
    Pool(store, KVLOFT_ORDER_CONTIGUOUS, {&start, 1}, {2, 1024, 2, 8});
    REFUSED(Pool(store, unread<const Plane>(2049), 2), "2049 planes");
    pool_of(Plane(0, start, 32, 1, {{2, 16}, {2, 8}, {2, 4}, {2, 2}}), 2);
    REFUSED(pool_of(Plane(0, start, 64, 1, {{2, 32}, {2, 16}, {2, 8}, {2, 4}, {2, 2}}), 2), "n_axes is 5");
    pool_of(Plane(0, start, 8ull << 30, 4ull << 30), 2);
    REFUSED(pool_of(Plane(0, start, 8ull << 30, (4ull << 30) + 1), 2), "a page to 4294967297 bytes");

    const auto plain = pool_of(Plane(0, start, 8, 8), 2);
    plain.view(Numbers(1 << 24));
    REFUSED(plain.view(unread<const uint32_t>((1 << 24) + 1)), "n_pages is 16777217");
    const auto combed = pool_of(Plane(0, start, 2 * MIB, 1, {{MIB, 2}}), 2);
    combed.view(Numbers(128));
    REFUSED(combed.view(Numbers(129)), "135266304 runs");

    uint64_t seed = 1;
    const auto axis = [&] { return kvloft_axis{200, (1ull << 50) + (next_random(&seed) >> 14)}; };
    const uint64_t page_stride = axis().stride;
    REFUSED(pool_of(Plane(0, start, page_stride, 1, {axis(), axis(), axis(), axis()}), 200), "too irregular");
}

void index_contents() {
    REFUSED(Index::open((1 << 20) + 1), "block_tokens is 1048577");
    const auto index = Index::open(1 << 20);
    const auto insert = [&](uint64_t worker, uint64_t id, uint64_t hash) {
        index.insert(worker, {}, {&id, 1}, Prompt::of_hashes({&hash, 1}));
    };
    const Ids chain = numbered(1 << 20);
    index.insert(0, {}, chain, Prompt::of_hashes(chain));
    const auto longer = unread<const uint64_t>(chain.size() + 1);
    REFUSED(index.insert(0, {}, longer, Prompt::of_hashes(longer)), "1048577 blocks");

    for (uint64_t id = 0; id < 1024; id++) insert(1, id, 0);
    REFUSED(insert(1, 1024, 0), "one block has 1024 ids");
    for (const uint64_t id : chain) insert(2, id, id);
    REFUSED(insert(2, 0, 0), "1048576 branches");
    for (uint64_t worker = 3; worker < 65536; worker++) insert(worker, 0, worker);
    REFUSED(insert(65536, 0, 0), "65536 workers");

    CHECK(index.route(Prompt::of_hashes(chain), std::vector<Candidate>(65536)).cost == 0);
    REFUSED(index.route(Prompt::of_hashes(chain), unread<const Candidate>(65537)), "65537 candidates");
    const auto vast = Prompt(Tokens(unread<uint32_t>(1 << 30))).raw();
    size_t count;
    REFUSED(check(kvloft_routing_hashes(&vast, 1, nullptr, nullptr, 1, &count)), "and capacity is 1");

    const auto small = Index::open(IndexOptions(4).max_bytes(MIB));
    THROWS((Cap(), small.insert(0, {}, chain, Prompt::of_hashes(chain))), NO_SPACE, "max_bytes is 1048576");
}

// Some msgpack, and then a list of zeros.
Bytes with_list(std::string_view head, uint32_t count) {
    Bytes bytes(head.begin(), head.end());
    bytes.push_back(0xdd);
    for (int shift = 24; shift >= 0; shift -= 8) bytes.push_back(count >> shift);
    bytes.resize(bytes.size() + count);
    return bytes;
}

void event_batches() {
    const auto index = Index::open(4);
    const auto rejection = [&](const Bytes &batch) {
        return std::string((Cap(), index.apply(0, batch)).first_rejection);
    };
    CHECK(index.apply(0, with_list("\x94\x01\x90\xc0", 64 * MIB - 9)).outcome == KVLOFT_OUTCOME_APPLIED);
    REFUSED(index.apply(0, unread<const uint8_t>(64 * MIB + 1)), "67108865 bytes");
    CHECK(index.apply(0, with_list("\x92\x01", 1 << 20)).rejected_events == 1 << 20);
    REFUSED(index.apply(0, with_list("\x92\x01", (1 << 20) + 1)), "1048577 events");

    // Such ids take eight times their room in the batch.
    CHECK(rejection(with_list("\x92\x01\x91\x92\xab\x42lockStored", 8 << 20)) ==
          "event 0: it has 8388608 blocks; the limit is 1048576");
    CHECK(strstr(rejection(with_list("\x92\x01\x91\x92\xac\x42lockRemoved", 8 << 20)).c_str(), "memory"));

    const auto in_group = [](std::string_view number) {
        const std::string batch = "\x92\x01\x91\x94\xac\x42lockRemoved\x90\xc0" + std::string(number);
        return Bytes(batch.begin(), batch.end());
    };
    CHECK(rejection(in_group("\xcc\xff")).empty());
    CHECK(rejection(in_group({"\xcd\x01\x00", 3})) == "event 0: group_idx is 256, which is too large");
    CHECK(index.stats().over_limit_events == 2);
}

void filters() {
    const auto filter = Filter::open(10, 4096);
    REFUSED(Filter::open(10, 4097), "max_kicks is 4097");
    THROWS((Cap(), Filter::open(1 << 28)), NO_SPACE, "allocate");
    REFUSED(Filter::open((1 << 28) + 1), "blocks is 268435457");
    const auto replica = Replica::open(4);
    CHECK(replica.apply(15, filter.snapshot()));
    REFUSED(replica.apply(16, filter.snapshot()), "lanes 0 to 15");
}

void recordings() {
    const std::string path = disk + "/records", text(4096, 't');
    REFUSED(records::start(path, records::Options().max_bytes(MIB - 1)), "the least is 1 MiB");
    REFUSED(records::start(path, records::Options().label(text + "t")), "label has more than 4096 bytes");
    records::start(path, records::Options().max_bytes(MIB).label(text));
    // Marks alone leave no session.
    publish(open(), "a", {0});
    records::mark(text, text);
    REFUSED(records::mark(text + "t"), "more than 4096 bytes");
    REFUSED(records::mark("name", text + "t"), "more than 4096 bytes");
    records::stop(60s);
    size_t marks = 0;
    records::read(path, "mark", 0, [&](const kvloft_record &) { marks++; });
    CHECK(marks == 1);
}

}  // namespace

int main(int argc, char **argv) {
    CHECK(argc == 3);
    memory = argv[1], disk = argv[2];
    unreadable = mmap(nullptr, 4ull << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    // Or the heap could keep, and hand out again, large blocks that were freed before a cap.
    CHECK(unreadable != MAP_FAILED && mallopt(M_MMAP_THRESHOLD, 128 * KIB));
    for (const auto test : {connections, items, caches, sequences, resident_blocks, pools, index_contents,
                            event_batches, filters, recordings}) {
        const pid_t child = fork();
        if (child == 0) test(), _exit(0);
        expect_success(child);
    }
}
