// Reads and spoils what an engine has stored.
#ifndef KVLOFT_TESTS_STORED_HPP
#define KVLOFT_TESTS_STORED_HPP

#include "engine.hpp"

#include <fstream>

// The cache that an engine with no fingerprint has.
inline kvloft::Cache cache_of(const kvloft::Store &store, const Setup &setup) {
    using namespace kvloft::llama::detail;
    const Plain plain(setup);
    const Memory memory(plain.ctx, setup.context);
    return Storage(store, identity_of(store, plain.ctx, setup.origin()), Layout(memory, block, 0), {}).cache;
}

inline Bytes stored_part(const kvloft::Cache &cache, const Prompt &tokens, size_t part) {
    const auto borrow = cache.acquire(cache.sequence(tokens)).borrow(part);
    return {borrow.data(), borrow.data() + borrow.size()};
}

// Flips a bit wherever the store's files hold the end of `object`.
inline void damage(const Bytes &object) {
    size_t flipped = 0;
    for (const auto &entry : std::filesystem::directory_iterator(scratch("store"))) {
        std::fstream file(entry.path(), std::ios::in | std::ios::out | std::ios::binary);
        std::string contents(entry.file_size(), '\0');
        file.read(contents.data(), contents.size());
        const std::string ending(object.end() - 64, object.end());
        for (size_t at = 0; (at = contents.find(ending, at)) != std::string::npos; at++, flipped++)
            file.seekp(at).put(contents[at] ^ 1);
    }
    CHECK(flipped > 0);
}

#endif  // KVLOFT_TESTS_STORED_HPP
