// The store as one context uses it. A fault in it is counted, and costs only the state that it touches.
#ifndef KVLOFT_LLAMA_STORAGE_HPP
#define KVLOFT_LLAMA_STORAGE_HPP

#include "layout.hpp"

namespace kvloft::llama {

struct Counters {
    uint64_t tokens_restored = 0;
    // Those that `resume` found in the sequence itself.
    uint64_t tokens_kept = 0;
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
        : cache(Cache::open(layout.added_to(identity), layout.cache_options(store))),
          timeout(store_timeout) {}

    // Where there are no blocks to show how far prompts are the same, a mark of one byte stands in for each.
    // They are checkpoints in a scope of their own, so that a purge takes them and no restore does.
    Sequence marks(Span<const llama_token> tokens, Scope scope) const {
        return cache.sequence(tokens, scope.adapter(digest_of("kvloft: marks of prompts"), 1));
    }

    void fault(const char *what) {
        counters.faults++;
        counters.last_fault = what;
    }

    Cache cache;
    Timeout timeout;
    Counters counters;
};

}  // namespace detail
}  // namespace kvloft::llama

#endif  // KVLOFT_LLAMA_STORAGE_HPP
