// Jobs on a cache and its sequences.
#ifndef KVLOFT_SCALING_CACHE_HPP
#define KVLOFT_SCALING_CACHE_HPP

#include "trial.hpp"

namespace scaling {

constexpr uint32_t block_tokens = 16;

inline Identity weights() { return Identity().add("weights", "w"); }
inline CacheOptions options() { return CacheOptions().block_tokens(block_tokens).lease_ttl(patience); }
inline ResidentCache resident(size_t pages) { return {weights(), options(), ResidentOptions(pages)}; }
// One more token lets every block match.
inline std::vector<uint32_t> prompt(size_t blocks) { return numbered<uint32_t>(blocks * block_tokens + 1); }

inline void place(const ResidentCache &cache, Sequence &sequence, size_t block, std::vector<uint32_t> pages,
                  uint32_t space = 0, uint64_t classes = 1) {
    require(cache.publish_pages(sequence, block, pages, {classes, 0, {}, space}).n_stored == pages.size(),
            "pages were not stored");
}

inline void require_all(const Lease &lease, size_t blocks) {
    require(lease.tokens() == blocks * block_tokens, "a match fell short");
}

inline void identity_fields(const Trial &trial) {
    Identity identity;
    for (size_t at = 0; at < trial.n; at++) identity.add(std::to_string(at), at);
    trial.measure([&] { ResidentCache(identity, options(), ResidentOptions(1)); });
}

inline void adapters(const Trial &trial) {
    const auto cache = resident(1);
    Scope scope;
    for (size_t at = 0; at < trial.n; at++) scope.adapter({}, at);
    trial.measure([&] { cache.sequence(prompt(1), scope).key(0); });
}

// Each block has a medium, and is published alone.
inline void media(const Trial &trial) {
    const ResidentCache cache(weights(), options(), ResidentOptions(trial.n).events());
    const auto tokens = prompt(trial.n);
    Scope scope;
    for (size_t block = trial.n; block--;) scope.media({}, block * block_tokens, block_tokens);
    trial.measure([&] {
        auto sequence = cache.sequence(tokens, scope);
        for (uint32_t block = 0; block < trial.n; block++) place(cache, sequence, block, {block});
    });
}

inline void stored_blocks(const Trial &trial) {
    const auto cache = Cache::open(weights(), options().store(trial.store(trial.n)));
    const auto tokens = prompt(trial.n);
    trial.measure([&] {
        const auto sequence = cache.sequence(tokens);
        for (size_t block = 0; block < trial.n; block++) cache.publish(sequence, block, "x", 1);
        const auto lease = cache.acquire(sequence);
        require_all(lease, trial.n);
        for (size_t part = 0; part < trial.n; part++) lease.borrow(part);
    });
}

inline void saved_pages(const Trial &trial) {
    const auto store = trial.store(trial.n);
    std::vector<char> bytes(256 * trial.n);
    const kvloft_tensor start{store.register_region(bytes.data(), bytes.size()), 0};
    const Pool pool(store, KVLOFT_ORDER_CONTIGUOUS, {&start, 1}, {uint32_t(trial.n), 2, 2, 64});
    const auto cache = Cache::open(weights(), options().store(store));
    const auto sequence = cache.sequence(prompt(trial.n));
    const auto pages = numbered<uint32_t>(trial.n);
    trial.measure([&] {
        pool.save(cache, sequence, pages).finish();
        require(pool.load(cache, cache.acquire(sequence), pages).finish().n_good == trial.n,
                "a load fell short");
    });
}

inline void resident_blocks(const Trial &trial) {
    const auto cache = resident(trial.n);
    const auto tokens = prompt(trial.n);
    trial.measure([&] {
        auto sequence = cache.sequence(tokens);
        place(cache, sequence, 0, numbered<uint32_t>(trial.n));
        require_all(cache.acquire(cache.sequence(tokens)), trial.n);
        sequence.trim(0);
        for (size_t at = 0; at < trial.n; at++)
            require(cache.evict_pages(1, 1).n_pages == 1, "none was evicted");
    });
}

// A block at a time, with a window and a checkpoint after each.
inline void hybrid_blocks(const Trial &trial) {
    const auto spaces = options()
                            .space(Space(KVLOFT_SPACE_PAGED))
                            .space(Space(KVLOFT_SPACE_WINDOW).window_tokens(8 * block_tokens))
                            .space(Space(KVLOFT_SPACE_RECURRENT));
    const ResidentCache cache(weights(), spaces, ResidentOptions(trial.n));
    const auto tokens = prompt(trial.n);
    trial.measure([&] {
        auto sequence = cache.sequence(tokens);
        for (uint32_t block = 0; block < trial.n; block++) {
            sequence.advance(KVLOFT_STEP_PREFILL, block * block_tokens, block_tokens, KVLOFT_STEP_CAPTURED);
            for (const uint32_t space : {0, 1, 2}) place(cache, sequence, block, {block}, space);
        }
        require_all(
            cache.acquire(cache.sequence(tokens), {0, 0, 0, {}, {}, KVLOFT_ACCEPT_EXACT, block_tokens}),
            trial.n);
        sequence.trim(0);
        require(cache.evict_pages(trial.n, trial.n).n_pages == trial.n, "an eviction fell short");
    });
}

// Each token is followed by a draft that is rejected.
inline void decoded_tokens(const Trial &trial) {
    const ResidentCache cache(weights(), options().space(Space(KVLOFT_SPACE_RECURRENT)), ResidentOptions(1));
    auto sequence = cache.sequence({});
    trial.measure([&] {
        for (uint32_t at = 0; at < trial.n; at++) {
            const uint32_t tokens[] = {at, 0};
            sequence.append(tokens);
            sequence.advance(KVLOFT_STEP_DECODE, at, 1, KVLOFT_STEP_CAPTURED);
            sequence.advance(KVLOFT_STEP_DECODE, at + 1, 1);
            sequence.trim(at + 1);
            require(sequence.state().valid_tokens == at + 1, "a step was lost");
        }
    });
}

inline void leases_and_forks(const Trial &trial) {
    const auto cache = resident(64);
    auto sequence = cache.sequence(prompt(64));
    place(cache, sequence, 0, numbered<uint32_t>(64));
    trial.measure([&] {
        std::vector<Lease> leases;
        std::vector<Sequence> forks;
        while (forks.size() < trial.n)
            forks.push_back(sequence.fork()), leases.push_back(cache.acquire(sequence));
        require_all(leases.back(), 64);
    });
}

template <bool has_own_class>
void tenants(const Trial &trial) {
    const auto cache = resident(trial.n);
    const auto tokens = prompt(1);
    trial.measure([&] {
        for (uint32_t tenant = 0; tenant < trial.n; tenant++) {
            auto sequence = cache.sequence(tokens, Scope().salt(std::to_string(tenant)));
            place(cache, sequence, 0, {tenant}, 0, has_own_class ? tenant + 1 : 1);
        }
        for (size_t tenant = 0; tenant < trial.n; tenant++)
            require(cache.purge_salt(std::to_string(tenant)) == 1, "a purge fell short");
    });
}

inline void variants(const Trial &trial) {
    const ResidentCache cache(weights(), options(), ResidentOptions(256 * trial.n).max_variants(trial.n));
    const auto tokens = prompt(256);
    trial.measure([&] {
        for (uint32_t variant = 0; variant < trial.n; variant++) {
            auto sequence = cache.sequence(tokens);
            sequence.advance(KVLOFT_STEP_PREFILL, 0, variant + 1);
            sequence.advance(KVLOFT_STEP_PREFILL, variant + 1, tokens.size() - variant - 1);
            place(cache, sequence, 0, numbered(256, 256 * variant));
            require_all(cache.acquire(cache.sequence(tokens)), 256);
        }
    });
}

inline void publish_parts(const Trial &trial, uint32_t spaces, uint32_t shards) {
    auto given = options().shards(shards);
    for (uint32_t space = 0; space < spaces; space++) given.space(Space(KVLOFT_SPACE_PAGED));
    const auto store = trial.store(64 * trial.n);
    const auto cache = Cache::open(weights(), given.store(store));
    const auto sequence = cache.sequence(prompt(64));
    trial.measure([&] {
        for (size_t block = 0; block < 64; block++)
            for (uint32_t part = 0; part < trial.n; part++)
                cache.publish(sequence, block, "x", 1, {{part % spaces, part % shards}, 0, {}});
        require_all(cache.acquire(sequence), 64);
    });
}

}  // namespace scaling

#endif
