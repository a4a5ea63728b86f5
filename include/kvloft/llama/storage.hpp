// The store as one context uses it. A fault in it is counted, and costs only the state that it touches.
#ifndef KVLOFT_LLAMA_STORAGE_HPP
#define KVLOFT_LLAMA_STORAGE_HPP

#include "layout.hpp"

namespace kvloft::llama {

struct Counters {
    uint64_t tokens_restored = 0;
    // Blocks, blocks of a window, and checkpoints.
    uint64_t objects_published = 0;
    uint64_t objects_rejected = 0;
    // Damage, a lack of room, and errors from the store.
    uint64_t faults = 0;
    std::string last_fault;
};

namespace detail {

struct Storage {
    Storage(const Store &store, const Identity &identity, const Layout &layout, Timeout store_timeout)
        : cache(Cache::open(layout.added_to(identity), layout.cache_options(store))), timeout(store_timeout) {
        if (layout.kind != Layout::Whole) return;
        marks = Cache::open(identity, CacheOptions().store(store).block_tokens(layout.block));
    }

    void fault(const char *what) {
        counters.faults++;
        counters.last_fault = what;
    }

    Cache cache;
    // Where there are no blocks to show how far prompts are the same, a byte stands in for each. As a space
    // of `cache` they would chain the checkpoints, and none could be evicted before all later ones.
    std::optional<Cache> marks;
    Timeout timeout;
    Counters counters;
};

}  // namespace detail
}  // namespace kvloft::llama

#endif  // KVLOFT_LLAMA_STORAGE_HPP
