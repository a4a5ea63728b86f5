// A pool in device memory, with a pinned mirror through which the tests see it.
#ifndef RIG_HPP
#define RIG_HPP

#include <kvloft/kvloft.hpp>

#include "../../c_tests/harness.h"
#include "gpu.hpp"

using Bytes = std::vector<char>;
using Numbers = std::vector<uint32_t>;

// In each layer, `runs` runs a page that lie as [run][page], each followed by a gap.
struct Geometry {
    uint64_t layers, runs, run_bytes, gap = 0;
    static constexpr uint32_t pages = 5;

    uint64_t step() const { return run_bytes + gap; }
    uint64_t page_bytes() const { return layers * runs * run_bytes; }
    uint64_t size() const { return layers * runs * pages * step(); }

    std::vector<kvloft::Plane> planes(uint64_t region) const {
        std::vector<kvloft::Plane> all;
        for (uint32_t layer = 0; layer < layers; layer++)
            all.push_back({layer,
                           {region, layer * runs * pages * step()},
                           step(),
                           run_bytes,
                           {{runs, pages * step()}}});
        return all;
    }

    // The pages' blocks, from an image of the pool.
    Bytes blocks(const char *image, const Numbers &numbers) const {
        Bytes all;
        for (uint32_t page : numbers)
            for (uint64_t run = 0; run < layers * runs; run++) {
                const char *start = image + (run * pages + page) * step();
                all.insert(all.end(), start, start + run_bytes);
            }
        return all;
    }
};

struct Rig {
    Geometry geometry;
    std::shared_ptr<char> device = gpu::device_memory(geometry.size()),
                          mirror = gpu::pinned_memory(geometry.size());
    gpu::Stream stream{};

    Rig(const Geometry &shape, uint64_t seed) : geometry(shape) {
        enqueue_fill(seed);
        stream.synchronize();
    }

    void enqueue_fill(uint64_t seed) const {
        fill(mirror.get(), geometry.size(), seed);
        stream.copy(device.get(), mirror.get(), geometry.size());
    }
    void enqueue_download() const { stream.copy(mirror.get(), device.get(), geometry.size()); }
    Bytes blocks(const Numbers &pages) const {
        enqueue_download();
        stream.synchronize();
        return geometry.blocks(mirror.get(), pages);
    }
    kvloft::Pool pool(const kvloft::Store &store) const {
        const auto region = kvloft::register_cuda(store, 0, device.get(), geometry.size());
        return kvloft::Pool(store, geometry.planes(region), geometry.pages);
    }
};

// An empty store, and a sequence of as many blocks as a pool has pages.
struct Session {
    kvloft::Store store;
    kvloft::Cache cache = kvloft::Cache::open(kvloft::Identity().add("weights", "test"),
                                              kvloft::CacheOptions().block_tokens(1).store(store));
    kvloft::Sequence sequence = cache.sequence(Numbers(Geometry::pages + 1, 7));

    explicit Session(const std::string &directory)
        : store(kvloft::Store::connect(directory + "?size=48MiB",
                                       kvloft::StoreOptions().timeout(std::chrono::minutes(5)))) {
        store.purge_prefix("");
    }

    Bytes stored() const {
        Bytes all;
        const auto lease = cache.acquire(sequence);
        for (size_t part = 0; part < lease.parts(); part++) {
            const auto block = lease.borrow(part);
            all.insert(all.end(), block.data(), block.data() + block.size());
        }
        return all;
    }
    kvloft::Transfer save(const kvloft::Pool &pool, const Numbers &pages, CUevent after = nullptr) const {
        kvloft::SaveOptions options;
        options.after_event = after;
        return pool.save(cache, sequence, pages, options);
    }
    kvloft::Transfer load(const kvloft::Pool &pool, const Numbers &pages, bool by_layers,
                          CUevent after = nullptr) const {
        return pool.load(cache, cache.acquire(sequence), pages, {0, by_layers, after, {}});
    }
};

inline const Numbers sources{3, 0, 4}, targets{1, 4, 2};

inline bool is_still_running(const kvloft::Transfer &transfer) {
    return !transfer.operation().wait_for(std::chrono::milliseconds(40)).retired;
}

// The work throws an error of this status, whose message holds `cause`.
template <class Work>
bool throws(kvloft_status status, const char *cause, Work &&work) {
    try {
        work();
    } catch (const kvloft::Error &error) {
        return error.status() == status && strstr(error.what(), cause);
    }
    return false;
}

#endif
