// The C++ wrappers: ownership, errors, and one request's path.
#include "harness.h"

#include <kvloft/kvloft.hpp>

using namespace std::chrono_literals;

template <class... T>
constexpr bool move_only =
    ((std::is_nothrow_move_constructible_v<T> && !std::is_copy_constructible_v<T>) && ...);
static_assert(move_only<kvloft::Store, kvloft::Cache, kvloft::Sequence, kvloft::Lease, kvloft::Borrow,
                        kvloft::Reservation, kvloft::Operation>);

template <class Call>
static kvloft_status status_of(Call call) {
    try {
        call();
        return KVLOFT_OK;
    } catch (const kvloft::Error &error) {
        return error.status();
    }
}

static void batches(const kvloft::Store &store) {
    char out[3] = {};
    kvloft::Item puts[] = {kvloft::Item("a", "hi", 3)};
    std::vector<kvloft::Item> gets = {kvloft::Item("a", out, 3), kvloft::Item("b", out, 3)};
    store.submit_put(puts, 5s).wait();
    store.get(gets);
    CHECK(gets[0].done() && !gets[1].done() && strcmp(out, "hi") == 0);
    CHECK(store.borrow(puts[0]).size() == 3);
    CHECK(store.stats().pinned_bytes == 0);

    kvloft::Item room("c", nullptr, 10);
    CHECK(store.reserve(room).size() == 10 && store.stats().objects == 1);
    CHECK(status_of([&] { store.purge_prefix(std::string("\0a", 2)); }) == KVLOFT_ERROR_INVALID);
    CHECK(store.purge_prefix("a") == 1);
}

static kvloft::Lease request(const kvloft::Store &store) {
    const auto identity =
        kvloft::Identity().add("weights", kvloft::digest("w", 1)).add("kv", "f16").add("rope", 1e4);
    const auto cache = kvloft::Cache::open(identity, kvloft::CacheOptions().block_tokens(2).store(store));
    const auto sequence = cache.sequence(std::vector<int32_t>{1, 2, 3, 4, 5}, kvloft::Scope().salt("alice"));
    CHECK(!cache.acquire(sequence) && cache.publish(sequence, 0, "one", 4) == KVLOFT_PUBLISH_STORED);
    auto room = cache.reserve(sequence, 1, 4);
    memcpy(room.data(), "two", 4);
    CHECK(room.commit() && !cache.reserve(sequence, 1, 4) && cache.match(sequence).n_tokens == 4);
    CHECK(status_of([&] { sequence.key(2); }) == KVLOFT_ERROR_INVALID);
    return cache.acquire(sequence, 1s);
}

int main(int, char **argv) {
    auto store =
        kvloft::Store::connect(argv[1] + std::string("?size=1M"), kvloft::StoreOptions().timeout(3s));
    batches(store);
    const auto lease = request(store);
    CHECK(store.purge_salt("") == 0 && store.purge_salt("alice") == 2);
    store.close();
    CHECK(lease.tokens() == 4 && memcmp(lease.borrow(1).data(), "two", 4) == 0);
    CHECK(status_of([&] { store.stats(); }) == KVLOFT_ERROR_INVALID);
}
