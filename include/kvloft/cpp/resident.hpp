// A cache that keeps track of the engine's own pages.
#ifndef KVLOFT_RESIDENT_HPP
#define KVLOFT_RESIDENT_HPP

#include <vector>

#include "index.hpp"
#include "pool.hpp"

namespace kvloft {

// kvloft_resident_options has the meaning and the default of each.
class ResidentOptions {
public:
    // For a model whose spaces all name their own pages.
    ResidentOptions() = default;
    explicit ResidentOptions(const Pool &pool) { raw_.pool = pool.handle(); }
    explicit ResidentOptions(uint32_t n_pages, uint64_t page_bytes = 1) {
        raw_.n_pages = n_pages;
        raw_.page_bytes = page_bytes;
    }
    // A KVLOFT_OFFLOAD_*.
    ResidentOptions &offload(uint32_t offload) { return raw_.offload = offload, *this; }
    // A KVLOFT_POLICY_*.
    ResidentOptions &policy(uint32_t policy) { return raw_.policy = policy, *this; }
    ResidentOptions &max_bytes(uint64_t bytes) { return raw_.max_bytes = bytes, *this; }
    ResidentOptions &max_variants(uint32_t count) { return raw_.max_variants = count, *this; }
    ResidentOptions &events() { return raw_.flags |= KVLOFT_RESIDENT_EVENTS, *this; }

    const kvloft_resident_options &raw() const noexcept { return raw_; }

private:
    kvloft_resident_options raw_ = detail::sized<kvloft_resident_options>();
};

struct PlaceOptions {
    uint64_t classes = 1;
    int32_t priority = 0;
    Timeout timeout;
    uint32_t space = 0;
};

struct FetchOptions : PlaceOptions {
    // A CUDA event after the engine's last use of the pages.
    void *after_event = nullptr;
};

// kvloft_evict_request has the meaning of each field.
struct EvictOptions {
    uint64_t max_bytes = 0;
    uint64_t classes = 0;
    uint64_t protected_bytes = 0;
    uint32_t flags = 0;
    Timeout timeout;
    uint32_t space = 0;
};

struct Placed : kvloft_publish_result {
    explicit Placed(size_t n_pages)
        : kvloft_publish_result(detail::sized<kvloft_publish_result>()), freed(n_pages) {}
    // For the engine to free: its own copies of the duplicates, and then the pages that were displaced.
    std::vector<uint32_t> freed;
};

struct Evicted : kvloft_evict_result {
    // These are the engine's again.
    std::vector<uint32_t> pages;
};

// A fetch in flight. Only finish() says which of its pages the cache has kept, so call it after a cancel too.
class Fetch {
public:
    Fetch(Fetch &&) = default;

    const Operation &operation() const noexcept { return operation_; }
    // Waits until the work has retired. A failure is refused pages here; operation().wait() throws its cause.
    const Placed &finish() const {
        while (!operation_.wait_for(std::chrono::hours(1)).retired) {
        }
        placed_->freed.resize(placed_->n_freed);
        return *placed_;
    }

private:
    friend class ResidentCache;
    explicit Fetch(size_t n_pages) : placed_(std::make_unique<Placed>(n_pages)) {}

    std::unique_ptr<Placed> placed_;
    Operation operation_{nullptr};
};

class ResidentCache : public Cache {
public:
    // The options need no store.
    ResidentCache(const Identity &identity, const CacheOptions &options, const ResidentOptions &resident)
        : Cache(open(identity, with(options.raw(), resident))) {}

    // `pages[i]` holds block `first_block + i`. A duplicate's number is replaced by the resident page's.
    [[nodiscard]] Placed publish_pages(Sequence &sequence, size_t first_block, Span<uint32_t> pages,
                                       const PlaceOptions &options = {}) const {
        Placed placed(pages.size());
        if (pages.empty()) return placed;
        auto request = placing<kvloft_publish_request>(pages, options, placed);
        request.sequence = sequence.handle();
        request.block = first_block;
        request.out_pages = pages.data();
        check(kvloft_cache_publish(handle(), &request, &placed, nullptr));
        placed.freed.resize(placed.n_freed);
        return placed;
    }

    // Loads the lease's parts into free pages, and adds them to the lease.
    [[nodiscard]] Fetch fetch(const Lease &lease, Pages pages, const FetchOptions &options = {}) const {
        Fetch fetch(pages.size());
        auto request = placing<kvloft_fetch_request>(pages, options, *fetch.placed_);
        request.lease = lease.match().lease;
        request.after_event = options.after_event;
        kvloft_op *op;
        check(kvloft_cache_fetch(handle(), &request, fetch.placed_.get(), &op));
        fetch.operation_ = Operation(op);
        return fetch;
    }

    [[nodiscard]] Evicted evict_pages(uint64_t target_bytes, size_t max_pages,
                                      const EvictOptions &options = {}) const {
        return evict_some(nullptr, target_bytes, max_pages, options);
    }
    // The block and all behind it.
    [[nodiscard]] Evicted evict_pages(const kvloft_key &key, size_t max_pages,
                                      const EvictOptions &options = {}) const {
        return evict_some(&key, 0, max_pages, options);
    }

    // These leave the store as it is, and give the number of blocks. The next evictions return their pages.
    uint64_t purge_salt(std::string_view salt) const { return purge(nullptr, salt.empty() ? "" : salt); }
    uint64_t purge_all() const { return purge("", {}); }

    // The events since the last call, as one batch in vLLM's msgpack. It is empty if there were none.
    std::vector<uint8_t> take_batch(uint32_t rank = 0) const {
        return detail::collect([&](auto sink, void *user) {
            return kvloft_cache_take_events(handle(), rank, nullptr, sink, user);
        });
    }
    // Takes the events since the last call into an index.
    void feed(const Index &index, Worker worker) const {
        struct Feed {
            kvloft_index *index;
            kvloft_worker worker;
            kvloft_status status;
        } feed{index.get(), worker, KVLOFT_OK};
        const kvloft_event_fn apply = [](void *user, const kvloft_event *event) {
            auto &[index, worker, status] = *static_cast<Feed *>(user);
            const auto [size, kind, parent, ids, n_ids, blocks] = *event;
            const kvloft_status applied =
                kind == KVLOFT_EVENT_STORED
                    ? kvloft_index_insert(index, worker, KVLOFT_INDEX_DEVICE, parent, ids, n_ids, blocks)
                : kind == KVLOFT_EVENT_REMOVED
                    ? kvloft_index_remove(index, worker, KVLOFT_INDEX_DEVICE, ids, n_ids)
                    : kvloft_index_clear(index, worker, KVLOFT_INDEX_DEVICE);
            if (applied != KVLOFT_OK) status = applied;
        };
        check(kvloft_cache_take_events(handle(), 0, apply, nullptr, &feed));
        check(feed.status);
    }

private:
    static kvloft_cache_options with(kvloft_cache_options options, const ResidentOptions &resident) noexcept {
        return options.resident = &resident.raw(), options;
    }
    template <class Request>
    static Request placing(Pages pages, const PlaceOptions &options, Placed &placed) noexcept {
        auto request = detail::sized<Request>();
        request.timeout_ms = options.timeout.ms();
        request.space = options.space;
        request.pages = pages.data();
        request.n_pages = pages.size();
        request.classes = options.classes;
        request.priority = options.priority;
        request.out_freed = placed.freed.data();
        return request;
    }
    Evicted evict_some(const kvloft_key *key, uint64_t target_bytes, size_t max_pages,
                       const EvictOptions &options) const {
        Evicted evicted{detail::sized<kvloft_evict_result>(), std::vector<uint32_t>(max_pages)};
        auto request = detail::sized<kvloft_evict_request>();
        request.timeout_ms = options.timeout.ms();
        request.space = options.space;
        request.key = key;
        request.flags = options.flags;
        request.target_bytes = target_bytes;
        request.max_bytes = options.max_bytes;
        request.classes = options.classes;
        request.protected_bytes = options.protected_bytes;
        request.out_pages = evicted.pages.data();
        request.capacity = max_pages;
        check(kvloft_cache_evict(handle(), &request, &evicted));
        evicted.pages.resize(evicted.n_pages);
        return evicted;
    }
    uint64_t purge(const char *prefix, std::string_view salt) const {
        auto request = detail::sized<kvloft_purge_request>();
        request.prefix = prefix;
        request.salt = salt.data();
        request.salt_size = salt.size();
        uint64_t count;
        check(kvloft_cache_purge(handle(), &request, &count));
        return count;
    }
};

}  // namespace kvloft

#endif  // KVLOFT_RESIDENT_HPP
