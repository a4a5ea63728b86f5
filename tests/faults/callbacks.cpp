// Callbacks that throw, and callbacks that call back in.
#include "resident.h"

#include <fstream>

namespace {

// Allocations of this size fail.
size_t unlucky_size;

void damage(const std::string &store) { std::fstream(store + "/kvloft.arena") << std::string(64 * KIB, 'x'); }

void a_log_that_throws_loses_only_its_line(const std::string &directory) {
    const auto store = kvloft::Store::connect(directory + "?size=1M");
    int lines = 0;
    const kvloft::Log log([&](uint32_t, std::string_view) { throw ++lines; });
    put_seeded(store.handle(), "a", 100, 1);
    put_seeded(store.handle(), "b", 100, 2);
    damage(directory);
    char bytes[100];
    kvloft::Item a("a", bytes, sizeof bytes), b("b", bytes, sizeof bytes);
    store.get({&a, 1});
    store.submit_get({&b, 1}).wait();
    CHECK(a.outcome == KVLOFT_ITEM_DAMAGED && b.outcome == KVLOFT_ITEM_DAMAGED && lines == 2);
}

void a_log_may_use_the_store(const std::string &directory) {
    const auto store = kvloft::Store::connect(directory + "?size=1M");
    int lines = 0;
    const kvloft::Log log([&](uint32_t level, std::string_view message) {
        CHECK(level == KVLOFT_LOG_WARNING && message.find("\"a\"") != message.npos);
        // This one would be logged too.
        CHECK(get_seeded(store.handle(), "b", 100, 2) == KVLOFT_ITEM_DAMAGED);
        CHECK(put_seeded(store.handle(), "a", 100, 1) == KVLOFT_ITEM_DONE);
        FAILS(kvloft_set_log(nullptr, nullptr, 0), BUSY, "cannot replace itself");
        lines++;
    });
    put_seeded(store.handle(), "a", 100, 1);
    put_seeded(store.handle(), "b", 100, 2);
    damage(directory);
    CHECK(get_seeded(store.handle(), "a", 100, 1) == KVLOFT_ITEM_DAMAGED && lines == 1);
    CHECK(get_seeded(store.handle(), "a", 100, 1) == KVLOFT_ITEM_DONE);
}

void sinks_may_use_their_handles() {
    const auto filter = kvloft::Filter::open(100);
    auto index = kvloft::Index::open(kvloft::IndexOptions(block_tokens).filter(filter));
    const kvloft_bytes_fn insert = [](void *user, const uint8_t *, size_t) {
        const auto &into = *static_cast<kvloft::Index *>(user);
        const uint64_t id[] = {into.stats().device_blocks};
        into.insert(1, std::nullopt, id, kvloft::Prompt::of_hashes(id));
    };
    OK(kvloft_index_dump(index.get(), insert, &index));
    OK(kvloft_filter_publish(filter.get(), KVLOFT_FILTER_DELTA, insert, &index));
    CHECK(index.stats().device_blocks == 2 && !filter.delta().empty());

    kvloft::ResidentCache cache(identity(), options(), kvloft::ResidentOptions(32, 100).events());
    const kvloft_event_fn publish_more = [](void *user, const kvloft_event *) {
        publish(*static_cast<kvloft::ResidentCache *>(user), "b", {2});
    };
    publish(cache, "a", {1});
    OK(kvloft_cache_take_events(cache.handle(), 0, publish_more, nullptr, &cache));
    CHECK(resident(cache, "b") == 1 && !cache.take_batch().empty());
}

void a_wrapper_s_sink_throws_to_the_caller() {
    const auto index = kvloft::Index::open(block_tokens);
    const auto dump = index.dump();
    unlucky_size = dump.size();
    try {
        index.dump();
    } catch (const std::bad_alloc &) {
        unlucky_size = 0;
    }
    CHECK(unlucky_size == 0 && index.dump() == dump);
}

}  // namespace

[[gnu::noinline]] void *operator new(size_t size) {
    if (size == unlucky_size) throw std::bad_alloc();
    return malloc(size);
}
[[gnu::noinline]] void operator delete(void *block) noexcept { free(block); }
[[gnu::noinline]] void operator delete(void *block, size_t) noexcept { free(block); }

int main(int, char **argv) {
    a_log_that_throws_loses_only_its_line(argv[1] + std::string("/throws"));
    a_log_may_use_the_store(argv[1] + std::string("/calls"));
    sinks_may_use_their_handles();
    a_wrapper_s_sink_throws_to_the_caller();
}
