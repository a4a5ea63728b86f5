// The cuckoo filter, which tells other sites what a pool holds, and its replicas.
#ifndef KVLOFT_FILTER_HPP
#define KVLOFT_FILTER_HPP

#include "prompt.hpp"

namespace kvloft {

class Filter {
public:
    // `blocks` is how many it must have room for. 0 is the default for the others.
    static Filter open(uint64_t blocks, uint32_t max_kicks = 0, uint64_t seed = 0) {
        auto options = detail::sized<kvloft_filter_options>();
        options.blocks = blocks;
        options.max_kicks = max_kicks;
        options.seed = seed;
        kvloft_filter *filter;
        check(kvloft_filter_open(&options, &filter));
        return Filter(filter);
    }

    // Adds an owner to each chain hash. Returns how many fitted; the capacity is exhausted if not all did.
    [[nodiscard]] size_t insert(Span<const uint64_t> keys) const {
        size_t done = 0;
        auto status = kvloft_filter_insert(get(), keys.data(), keys.size(), &done);
        if (status != KVLOFT_ERROR_NO_SPACE) check(status);
        return done;
    }
    // Throws at the first key that is absent. Those before it are removed.
    void remove(Span<const uint64_t> keys) const {
        check(kvloft_filter_remove(get(), keys.data(), keys.size(), nullptr));
    }

    // Empty if nothing has changed.
    [[nodiscard]] std::vector<uint8_t> delta() const { return publish(KVLOFT_FILTER_DELTA); }
    std::vector<uint8_t> snapshot() const { return publish(KVLOFT_FILTER_SNAPSHOT); }
    std::vector<uint8_t> heartbeat() const { return publish(KVLOFT_FILTER_HEARTBEAT); }
    kvloft_filter *get() const noexcept { return filter_.get(); }

private:
    explicit Filter(kvloft_filter *filter) noexcept : filter_(filter) {}
    std::vector<uint8_t> publish(uint32_t kind) const {
        return detail::collect(
            [&](auto sink, void *user) { return kvloft_filter_publish(get(), kind, sink, user); });
    }

    detail::Owned<kvloft_filter, kvloft_filter_close> filter_;
};

struct LaneMatches : kvloft_lane_matches {
    bool is_online(uint32_t lane) const noexcept {
        return lane < KVLOFT_REPLICA_LANES && (online >> lane & 1);
    }
};

class Replica {
public:
    static Replica open(uint32_t block_tokens, uint64_t seed = 0) {
        kvloft_replica *replica;
        check(kvloft_replica_open(block_tokens, seed, &replica));
        return Replica(replica);
    }

    // False if the lane is offline and needs a snapshot. Other faults throw. An empty delta does nothing.
    [[nodiscard]] bool apply(uint32_t lane, Span<const uint8_t> message) const {
        if (message.empty()) return true;
        auto status = kvloft_replica_apply(get(), lane, message.data(), message.size());
        if (status != KVLOFT_ERROR_STALE) check(status);
        return status == KVLOFT_OK;
    }
    void retire(uint32_t lane) const { check(kvloft_replica_apply(get(), lane, nullptr, 0)); }

    LaneMatches query(const Prompt &prompt) const {
        LaneMatches matches{detail::sized<kvloft_lane_matches>()};
        auto raw = prompt.raw();
        check(kvloft_replica_query(get(), &raw, &matches));
        return matches;
    }
    kvloft_replica *get() const noexcept { return replica_.get(); }

private:
    explicit Replica(kvloft_replica *replica) noexcept : replica_(replica) {}

    detail::Owned<kvloft_replica, kvloft_replica_close> replica_;
};

}  // namespace kvloft

#endif  // KVLOFT_FILTER_HPP
