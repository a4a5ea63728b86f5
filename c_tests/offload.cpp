// Resident pages over a store: offload, fetch, tiers, purge, and tensor parallel in two processes.
#include <sys/socket.h>

#include <future>

#include "resident.h"

namespace {

constexpr uint32_t n_pages = 24;
constexpr size_t page = 64 * KIB;

kvloft::Store connect(const std::string &directory) {
    return kvloft::Store::connect(directory + "?size=16MiB");
}

// An engine's memory. A page of it is filled from a seed.
struct Memory {
    explicit Memory(const kvloft::Store &store)
        : bytes(n_pages * page),
          tensor{store.register_region(bytes.data(), bytes.size()), 0},
          pool(store, KVLOFT_ORDER_CONTIGUOUS, {&tensor, 1}, {n_pages, 1, 1, page}) {}

    Numbers filled(Numbers pages, uint64_t seed) {
        for (const uint32_t number : pages) fill(&bytes[number * page], page, seed++);
        return pages;
    }
    bool has(const Numbers &pages, uint64_t seed) const {
        const auto is_right = [&](uint32_t number) { return holds(&bytes[number * page], page, seed++); };
        return std::all_of(pages.begin(), pages.end(), is_right);
    }

    std::vector<char> bytes;
    kvloft_tensor tensor;
    kvloft::Pool pool;
};

struct Engine : Memory {
    Engine(const kvloft::Store &store, uint32_t offload)
        : Memory(store),
          cache(identity(), options().store(store), kvloft::ResidentOptions(pool).offload(offload)) {}

    kvloft::ResidentCache cache;
};

void write_back_saves_what_is_evicted(const std::string &directory) {
    const auto store = connect(directory);
    Engine engine(store, KVLOFT_OFFLOAD_WRITE_BACK);
    const auto &cache = engine.cache;
    CHECK(publish(cache, "abcd", engine.filled({0, 1, 2, 3}, 10)).n_stored == 4 &&
          store.stats().objects == 0);
    {
        const auto view = engine.pool.view(Numbers{3});
        CHECK(cache.evict_pages(page, 1).outcome == KVLOFT_EVICT_SHORT);
    }
    CHECK((cache.evict_pages(2 * page, 2).pages == Numbers{3, 2} && store.stats().objects == 2));
    engine.filled({2, 3}, 99);
    {
        const auto unfinished = engine.pool.writable_view(Numbers{2});
        THROWS(publish(cache, "z", {2}), BUSY, "page 2 is busy");
    }

    auto sequence = cache.sequence(prompt("abcde"));
    auto lease = cache.acquire(sequence);
    CHECK(lease.match().resident_tokens == 8 && lease.tokens() == 16 && lease.parts() == 2);
    THROWS(cache.fetch(lease, Numbers{5, 1}), INVALID, "page 1 holds another resident block");
    THROWS(engine.pool.load(cache, lease, Numbers{0}), INVALID, "page 0 holds another resident block");
    CHECK(cache.fetch(lease, Numbers{5, 6}).finish().n_stored == 2);
    lease.consume(sequence);
    CHECK((sequence.pages() == Numbers{0, 1, 5, 6} && engine.has(sequence.pages(), 10)));
}

void requests_for_one_prefix_share_a_load(const std::string &directory) {
    const auto store = connect(directory);
    Engine writer(store, KVLOFT_OFFLOAD_WRITE_THROUGH);
    CHECK(publish(writer.cache, "abcd", writer.filled({0, 1, 2, 3}, 10)).n_stored == 4);
    store.flush();
    CHECK(store.stats().objects == 4);

    for (int round = 0; round < 20; round++) {
        Engine reader(connect(directory), KVLOFT_OFFLOAD_NONE);
        auto sequence = reader.cache.sequence(prompt("abcd"));
        std::vector<kvloft::Lease> leases;
        std::vector<kvloft::Fetch> fetches;
        for (int request = 0; request < 6; request++) leases.push_back(reader.cache.acquire(sequence));
        for (uint32_t at = 0; at < n_pages; at += 4)
            fetches.push_back(reader.cache.fetch(leases[at / 4], Numbers{at, at + 1, at + 2, at + 3}));
        size_t stored = 0, freed = 0;
        for (const auto &fetch : fetches)
            stored += fetch.finish().n_stored, freed += fetch.finish().freed.size();
        // Only the pages of the one load were written to.
        const size_t written = reader.bytes.size() - std::count(reader.bytes.begin(), reader.bytes.end(), 0);
        CHECK(stored == 4 && freed == 20 && written <= 4 * page);
        for (auto &lease : leases) {
            auto own = sequence.fork();
            lease.consume(own);
            CHECK(own.pages().size() == 4 && reader.has(own.pages(), 10));
        }
    }
}

void loads_by_layer_are_not_made_twice(const std::string &directory) {
    Engine engine(connect(directory), KVLOFT_OFFLOAD_WRITE_BACK);
    const auto &cache = engine.cache;
    CHECK(publish(cache, "ab", engine.filled({0, 1}, 10)).n_stored == 2 &&
          cache.evict_pages(2 * page, 2).n_pages == 2);
    kvloft::LoadOptions by_layers;
    by_layers.by_layers = true;
    auto first = cache.sequence(prompt("ab")), second = cache.sequence(prompt("abc"));
    const auto late = cache.acquire(second);
    {
        // A request that ends without publishing gives up its turn.
        const auto aborted = cache.acquire(first);
        CHECK(engine.pool.load(cache, aborted, Numbers{8, 9}).finish().n_good == 2);
        THROWS(engine.pool.load(cache, late, Numbers{4, 5}), BUSY, "another request is loading");
    }
    auto lease = cache.acquire(first);
    Numbers own = {2, 3};
    const auto load = engine.pool.load(cache, lease, own, by_layers);
    lease.consume(first);
    CHECK(load.finish().n_good == 2);
    THROWS(engine.pool.load(cache, late, Numbers{4, 5}, by_layers), BUSY, "another request is loading");
    CHECK(cache.publish_pages(first, 0, own).n_stored == 2);
    THROWS(engine.pool.load(cache, late, Numbers{4, 5}, by_layers), STALE, "has become resident");
    cache.acquire(second).consume(second);
    CHECK(second.pages() == own && engine.has(own, 10));
}

void the_budget_counts_stored_parts(const std::string &directory) {
    const auto store = connect(directory);
    Memory memory(store);
    const auto limited = options().store(store).max_leased_bytes(3 * page);
    const auto blobs = kvloft::Cache::open(identity(), limited);
    const kvloft::ResidentCache paged(identity(), limited, kvloft::ResidentOptions(memory.pool));
    for (const char *blocks : {"ab", "xy"})
        CHECK(memory.pool.save(blobs, blobs.sequence(prompt(blocks)), Numbers{0, 1}).finish().n_good == 2);
    for (const kvloft::Cache *cache : {&blobs, static_cast<const kvloft::Cache *>(&paged)}) {
        const auto acquire = [&](const char *blocks) {
            return cache->acquire(cache->sequence(prompt(blocks)));
        };
        {
            const auto one = acquire("ab"), same = acquire("ab");
            CHECK(one.parts() == 2 && cache->stats().leased_bytes == 2 * page);
            if (cache == &paged) CHECK(paged.fetch(one, Numbers{2, 3}).finish().n_stored == 2);
            THROWS(acquire("xy"), BUSY, "would pass their budget");
            CHECK(cache->stats().leased_bytes == 2 * page);
        }
        CHECK(cache->stats().leased_bytes == 0 && acquire("xy").parts() == 2);
    }
}

void a_fetch_that_cannot_start_refuses_its_pages(const std::string &directory) {
    Engine engine(connect(directory), KVLOFT_OFFLOAD_NONE);
    uint32_t pages[] = {0, 1}, freed[2];
    kvloft_fetch_request request{};
    request.struct_size = sizeof request;
    request.pages = pages;
    request.n_pages = 2;
    request.out_freed = freed;
    kvloft::Placed placed(0);
    FAILS(kvloft_cache_fetch(engine.cache.handle(), &request, &placed, nullptr), STALE, "expired");
    CHECK(placed.n_refused == 2 && placed.n_freed == 0);
}

void a_match_tells_the_tiers_apart(const std::string &fast, const std::string &slow) {
    const auto sequence_in = [](const kvloft::Cache &cache) { return cache.sequence(prompt("abcde")); };
    for (const auto &[directory, blocks] : {std::pair{fast, 2}, {slow, 4}}) {
        const auto cache = kvloft::Cache::open(identity(), options().store(connect(directory)));
        for (int block = 0; block < blocks; block++) cache.publish(sequence_in(cache), block, "x", 1);
    }
    const auto store = kvloft::Store::connect(fast + ";" + slow);
    const kvloft::ResidentCache cache(identity(), options().store(store), kvloft::ResidentOptions(4));
    CHECK(publish(cache, "a", {0}).n_stored == 1);
    const auto found = cache.match(sequence_in(cache));
    CHECK(found.resident_tokens == 4 && found.tier_tokens[0] == 8 && found.tier_tokens[1] == 16);
    CHECK(found.n_tokens == 16 && found.stop == KVLOFT_STOP_MISSING);
}

void a_purge_of_the_store_takes_resident_pages(const std::string &directory) {
    const auto store = connect(directory);
    Engine engine(store, KVLOFT_OFFLOAD_WRITE_BACK);
    const auto &cache = engine.cache;
    const auto red = kvloft::Scope().salt("red");
    CHECK(publish(cache, "ab", {0, 1}, {}, red).n_stored == 2 && cache.evict_pages(page, 1).n_pages == 1);
    CHECK(publish(cache, "ab", {2, 3}).n_stored == 2);
    {
        // A lease from before the purge must not bring its blocks back.
        const auto lease = cache.acquire(cache.sequence(prompt("ab"), red));
        CHECK(store.purge_salt("red") == 1 && cache.fetch(lease, Numbers{1}).finish().n_refused == 1);
    }
    CHECK(resident(cache, "ab", red) == 0 && cache.evict_pages(0, 9).pages == Numbers{0});
    store.purge_identity({});
    store.purge_prefix("other/");
    CHECK(resident(cache, "ab") == 2);
    store.purge_identity(cache.identity());
    CHECK(cache.evict_pages(9 * page, 9).n_pages == 2 && store.stats().objects == 0);
}

void a_load_from_before_a_purge_is_not_published(const std::string &directory) {
    const auto store = connect(directory);
    Engine engine(store, KVLOFT_OFFLOAD_WRITE_BACK);
    const auto &cache = engine.cache;
    CHECK(publish(cache, "ab", {0, 1}).n_stored == 2 && cache.evict_pages(2 * page, 2).n_pages == 2);
    auto sequence = cache.sequence(prompt("ab"));
    auto lease = cache.acquire(sequence);
    Numbers own = {2, 3};
    CHECK(engine.pool.load(cache, lease, own).finish().n_good == 2);
    lease.consume(sequence);
    CHECK(sequence.pages().empty() && store.purge_identity(cache.identity()) == 2);
    CHECK(cache.publish_pages(sequence, 0, own).n_refused == 2 && resident(cache, "ab") == 0);
}

// The other thread computes nothing: it only moves the blocks between the store and the pages.
void blocks_in_motion_do_not_outlive_a_purge(const std::string &directory) {
    const auto store = connect(directory);
    Engine engine(store, KVLOFT_OFFLOAD_WRITE_BACK);
    const auto &cache = engine.cache;
    const Numbers own = {0, 1, 2, 3};
    Numbers others(16);
    std::iota(others.begin(), others.end(), 4);
    for (int round = 0; round < 100; round++) {
        CHECK(publish(cache, "abcd", own).n_stored == 4 && cache.evict_pages(4 * page, 4).n_pages == 4);
        std::promise<void> purged;
        std::thread mover([&, end = purged.get_future()] {
            while (end.wait_for(0s) != std::future_status::ready) {
                if (const auto lease = cache.acquire(cache.sequence(prompt("abcd"))); lease.parts())
                    cache.fetch(lease, {own.data(), lease.parts()}).finish();
                (void)cache.evict_pages(4 * page, 4);
            }
        });
        // The purge waits for this, which gives a fetch the time to read what it is about to take.
        const auto save = engine.pool.save(cache, cache.sequence(prompt("0123456789ABCDEF")), others);
        store.purge_identity(cache.identity());
        purged.set_value();
        mover.join();
        CHECK(store.stats().objects == 0);
    }
}

// No call is made on the cache while the lease expires.
void an_idle_lease_frees_the_store(const std::string &directory) {
    const auto store = connect(directory);
    const auto idle = kvloft::Cache::open(identity(), options().store(store).lease_ttl(300ms));
    const auto other = kvloft::Cache::open(identity(), options().store(store));
    const auto sequence = idle.sequence(prompt("ab"));
    for (size_t block : {0, 1}) idle.publish(sequence, block, "x", 1);
    const auto lease = idle.acquire(sequence);
    const auto borrow = lease.borrow(0);
    await([&] { return other.evict(sequence.key(1)).outcome == KVLOFT_EVICT_DONE; });
    CHECK(other.evict(sequence.key(0)).outcome == KVLOFT_EVICT_PINNED);
    THROWS(lease.renew(), STALE, "expired");
}

// What a leader tells the other rank. Both use the same page numbers.
struct Order {
    enum { save, load, end } what;
    uint32_t first, count, pages[4];
};

// Gives how many of the order's pages this rank has done.
uint32_t obey(const Order &order, uint32_t rank, Memory &memory, const kvloft::Cache &cache) {
    const auto sequence = cache.sequence(prompt("abcd"));
    const Numbers pages(order.pages, order.pages + order.count);
    const uint64_t seed = 100 * rank + order.first;
    if (order.what == Order::save) {
        kvloft::SaveOptions shard;
        shard.address.shard = rank;
        shard.first_block = order.first;
        return memory.pool.save(cache, sequence, memory.filled(pages, seed), shard).finish().n_good;
    }
    const size_t known = order.first * block_tokens;
    const auto lease = cache.acquire(sequence, {rank, known, known + order.count * block_tokens, {}, {}});
    CHECK(lease.parts() == order.count);
    const uint32_t loaded = memory.pool.load(cache, lease, pages).finish().n_good;
    CHECK(memory.has(pages, seed));
    return loaded;
}

void two_ranks_share_one_match(const std::string &directory) {
    int line[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line) == 0);
    const pid_t child = fork();
    close(line[child != 0]);
    const auto store = connect(directory);
    const auto sharded = options().store(store).shards(2);
    const auto own = kvloft::Cache::open(identity(), sharded);
    Memory memory(store);
    if (child == 0) {
        for (Order order; read(line[1], &order, sizeof order) == sizeof order && order.what != Order::end;) {
            const uint32_t done = obey(order, 1, memory, own);
            CHECK(write(line[1], &done, sizeof done) == sizeof done);
        }
        _exit(0);
    }
    const auto tell = [&](const Order &order) {
        uint32_t done = 0;
        CHECK(write(line[0], &order, sizeof order) == sizeof order);
        CHECK(order.what == Order::end || read(line[0], &done, sizeof done) == sizeof done);
        return done;
    };
    const kvloft::ResidentCache leader(identity(), sharded, kvloft::ResidentOptions(memory.pool));
    auto sequence = leader.sequence(prompt("abcd"));

    // Block 0 is resident only, and the other rank has not saved block 3.
    CHECK(publish(leader, "a", {0}).n_stored == 1 &&
          obey({Order::save, 1, 3, {1, 2, 3}}, 0, memory, own) == 3);
    CHECK(leader.match(sequence).n_tokens == 4 && tell({Order::save, 1, 2, {1, 2}}) == 2);
    auto lease = leader.acquire(sequence);
    CHECK(lease.match().resident_tokens == 4 && lease.tokens() == 12);
    THROWS(leader.fetch(lease, Numbers{7}), UNSUPPORTED, "each rank saves and loads its own");

    // The store grows meanwhile, and the ranks keep to the leader's match.
    CHECK(tell({Order::save, 3, 1, {3}}) == 1);
    Order load{Order::load, 1, uint32_t(lease.parts()), {7, 8}};
    // The leader's load comes first, so that no rank is told to load what another request is loading.
    const uint32_t led = memory.pool.load(leader, lease, {load.pages, load.count}).finish().n_good;
    THROWS(memory.pool.load(leader, leader.acquire(sequence), Numbers{9}), BUSY,
           "another request is loading");
    const uint32_t everywhere = std::min(tell(load), led);
    CHECK(memory.has({7, 8}, 1));
    lease.consume(sequence);
    CHECK(leader.publish_pages(sequence, 1, {load.pages, everywhere}).n_stored == 2);
    CHECK((sequence.pages() == Numbers{0, 7, 8} && leader.match(sequence).n_tokens == 16));
    tell({Order::end, 0, 0, {}});
    expect_success(child);
}

}  // namespace

int main(int, char **argv) {
    const std::string memory = argv[1], disk = argv[2];
    two_ranks_share_one_match(memory + "/ranks");
    write_back_saves_what_is_evicted(memory + "/back");
    write_back_saves_what_is_evicted(disk + "/back");
    requests_for_one_prefix_share_a_load(disk + "/shared");
    loads_by_layer_are_not_made_twice(memory + "/layers");
    the_budget_counts_stored_parts(memory + "/budget");
    a_fetch_that_cannot_start_refuses_its_pages(memory + "/stale");
    a_match_tells_the_tiers_apart(memory + "/fast", disk + "/slow");
    a_purge_of_the_store_takes_resident_pages(memory + "/purge");
    blocks_in_motion_do_not_outlive_a_purge(disk + "/motion");
    a_load_from_before_a_purge_is_not_published(memory + "/loaded");
    an_idle_lease_frees_the_store(memory + "/idle");
}
