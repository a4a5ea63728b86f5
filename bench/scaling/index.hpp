// Jobs on an index and a filter.
#ifndef KVLOFT_SCALING_INDEX_HPP
#define KVLOFT_SCALING_INDEX_HPP

#include "cache.hpp"

namespace scaling {

inline void insert(const Index &index, uint64_t worker, const std::vector<uint64_t> &ids) {
    index.insert(worker, {}, ids, Prompt::of_hashes(ids));
}

inline void indexed_blocks(const Trial &trial) {
    const auto index = Index::open(block_tokens);
    const auto ids = numbered<uint64_t>(trial.n);
    trial.measure([&] {
        insert(index, 0, ids);
        require(index.query(Prompt::of_hashes(ids)).at(0).device_blocks == trial.n, "a query fell short");
        for (const uint64_t &id : ids) index.remove(0, {&id, 1});
    });
}

template <bool share_a_prompt>
void workers(const Trial &trial) {
    const auto index = Index::open(block_tokens);
    trial.measure([&] {
        for (uint64_t worker = 0; worker < trial.n; worker++)
            insert(index, worker * 0x9e3779b97f4a7c15, numbered(16, share_a_prompt ? 0 : 16 * worker));
        for (uint64_t worker = 0; worker < trial.n; worker++)
            index.remove_worker({worker * 0x9e3779b97f4a7c15, KVLOFT_INDEX_ALL_RANKS});
    });
    require(index.stats().workers == 0, "workers stayed");
}

// Each worker has the same system prompt, and a request of its own behind it.
inline Index fleet(size_t size) {
    auto index = Index::open(block_tokens);
    for (uint64_t worker = 0; worker < size; worker++) {
        auto ids = numbered(32, 32 * worker);
        std::iota(ids.begin(), ids.begin() + 16, 0);
        insert(index, worker, ids);
    }
    return index;
}

inline void dump(const Trial &trial) {
    const auto index = fleet(trial.n);
    trial.measure([&] {
        require(Index::load(block_tokens, index.dump()).stats().workers == trial.n, "a load fell short");
    });
}

inline void candidates(const Trial &trial) {
    const auto index = fleet(trial.n);
    const auto hashes = numbered<uint64_t>(32);
    std::vector<Candidate> all;
    for (uint64_t worker = 0; worker < trial.n; worker++) all.push_back({worker, 0, 0, 0, 0});
    trial.measure(
        [&] { require(index.route(Prompt::of_hashes(hashes), all).candidate == 0, "a wrong choice"); });
}

inline void events(const Trial &trial) {
    const ResidentCache cache(weights(), options(), ResidentOptions(trial.n).events());
    for (uint32_t page = 0; page < trial.n; page++) {
        auto sequence = cache.sequence(numbered(block_tokens, page));
        place(cache, sequence, 0, {page});
    }
    const auto index = Index::open(block_tokens);
    trial.measure([&] { index.apply(0, cache.take_batch()); });
    require(index.stats().device_blocks == trial.n, "events were lost");
}

inline void filtered_blocks(const Trial &trial) {
    const auto keys = numbered<uint64_t>(trial.n);
    trial.measure([&] {
        const auto filter = Filter::open(trial.n);
        const auto replica = Replica::open(block_tokens);
        require(replica.apply(0, filter.snapshot()) && filter.insert(keys) == trial.n &&
                    replica.apply(0, filter.delta()),
                "the filter fell short");
    });
}

}  // namespace scaling

#endif
