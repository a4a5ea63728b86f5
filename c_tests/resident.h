// What the tests of resident pages share.
#ifndef RESIDENT_H
#define RESIDENT_H

#include <algorithm>
#include <kvloft/kvloft.hpp>
#include <numeric>
#include <thread>

#include "harness.h"

using namespace std::chrono_literals;
using Numbers = std::vector<uint32_t>;

constexpr uint32_t block_tokens = 4;

// The statement throws KVLOFT_ERROR_`code`, and the message holds `cause`.
#define THROWS(statement, code, cause)                                               \
    try {                                                                            \
        (void)(statement);                                                           \
        CHECK(!"it did not throw");                                                  \
    } catch (const kvloft::Error &error) {                                           \
        CHECK(error.status() == KVLOFT_ERROR_##code && strstr(error.what(), cause)); \
    }

// A block for each letter, and one more token, so that all of them can match.
inline Numbers prompt(std::string_view blocks) {
    Numbers tokens;
    for (const char letter : blocks) tokens.insert(tokens.end(), block_tokens, letter);
    return tokens.push_back(0), tokens;
}

inline kvloft::Identity identity() { return kvloft::Identity().add("weights", "test"); }
inline kvloft::CacheOptions options() { return kvloft::CacheOptions().block_tokens(block_tokens); }

inline kvloft::Placed publish(const kvloft::ResidentCache &cache, std::string_view blocks, Numbers pages,
                              const kvloft::PlaceOptions &marks = {}, const kvloft::Scope &scope = {}) {
    auto sequence = cache.sequence(prompt(blocks), scope);
    return cache.publish_pages(sequence, blocks.size() - pages.size(), pages, marks);
}

inline size_t resident(const kvloft::Cache &cache, std::string_view blocks, const kvloft::Scope &scope = {}) {
    return cache.match(cache.sequence(prompt(blocks), scope)).resident_tokens / block_tokens;
}

template <class Condition>
void await(Condition holds) {
    for (const double start = now_ms(); !holds(); std::this_thread::sleep_for(1ms))
        CHECK(now_ms() < start + 20000);
}

#endif
