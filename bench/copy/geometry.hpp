// The pools that the copy benchmarks move, and kvloft's side of each row.
#ifndef KVLOFT_BENCH_GEOMETRY_HPP
#define KVLOFT_BENCH_GEOMETRY_HPP

#include <cstring>
#include <functional>
#include <kvloft/kvloft.hpp>
#include <numeric>
#include <random>

#include "../common/bench.hpp"

namespace bench {

constexpr uint64_t block_tokens = 16;

// Bytes of page 0 that lie side by side, and how far on they lie in each later page.
struct Run {
    uint64_t offset, size, page_stride;
};

// A pool in one allocation, with its pages shuffled.
struct Geometry {
    std::string name;
    uint64_t page_bytes;
    std::vector<uint32_t> pages;
    std::vector<kvloft::Plane> planes;
    // In stored order, and merged where they touch, which is the best that a peer can be given.
    std::vector<Run> runs;

    uint64_t bytes() const { return pages.size() * page_bytes; }
    uint64_t shortest_run() const {
        return std::min_element(runs.begin(), runs.end(), [](Run a, Run b) { return a.size < b.size; })->size;
    }
    std::string label() const { return name + " " + size_name(shortest_run()); }

    // Calls `move` with each run's offset in the pool, its offset among the stored blocks, and its size.
    template <class Move>
    void each_run(Move &&move) const {
        uint64_t stored = 0;
        for (uint32_t page : pages)
            for (const Run &run : runs) {
                move(run.offset + page * run.page_stride, stored, run.size);
                stored += run.size;
            }
    }

    void add(uint32_t layer, uint64_t offset, uint64_t page_stride, uint64_t run_bytes,
             kvloft_axis outer = {1, 0}, kvloft_axis inner = {1, 0}) {
        planes.push_back({layer, {0, offset}, page_stride, run_bytes, {outer, inner}, KVLOFT_ELEMENT_BF16});
        for (uint64_t index = 0; index < outer.count * inner.count; index++) {
            const uint64_t at =
                offset + index / inner.count * outer.stride + index % inner.count * inner.stride;
            if (!runs.empty() && runs.back().offset + runs.back().size == at &&
                runs.back().page_stride == page_stride)
                runs.back().size += run_bytes;
            else runs.push_back({at, run_bytes, page_stride});
        }
    }
};

inline std::vector<Geometry> geometries(uint64_t total_bytes) {
    std::vector<Geometry> all;
    // `part` adds the planes of one layer's keys or values, in a pool of `n` pages.
    using Part = std::function<void(Geometry &, uint32_t layer, uint64_t index, uint64_t n)>;
    const auto add = [&](std::string name, uint32_t layers, uint32_t parts, uint64_t part_bytes, Part part) {
        Geometry geometry{std::move(name), layers * parts * part_bytes, {}, {}, {}};
        geometry.pages.resize(total_bytes / geometry.page_bytes);
        std::iota(geometry.pages.begin(), geometry.pages.end(), 0);
        std::shuffle(geometry.pages.begin(), geometry.pages.end(), std::mt19937(1));
        for (uint32_t index = 0; index < layers * parts; index++)
            part(geometry, index / parts, index, geometry.pages.size());
        all.push_back(std::move(geometry));
    };

    // Llama-3-8B in bf16: 32 layers, and 8 heads of 128 for each of K and V.
    constexpr uint64_t N = block_tokens, H = 8, head = 256, token = H * head, part = N * token;
    const auto llama = [&](std::string name, Part planes) { add("llama " + name, 32, 2, part, planes); };
    llama("contiguous", [](auto &g, auto l, auto i, auto) { g.add(l, i * part, 64 * part, part); });
    llama("page-part",
          [](auto &g, auto l, auto i, auto n) { g.add(l, (l * n * 2 + i % 2) * part, 2 * part, part); });
    llama("part-page", [](auto &g, auto l, auto i, auto n) { g.add(l, i * n * part, part, part); });
    llama("head-page", [](auto &g, auto l, auto i, auto n) {
        g.add(l, i * n * part, N * head, N * head, {H, n * N * head});
    });
    llama("token-major", [](auto &g, auto l, auto i, auto n) {
        g.add(l, i % 2 * n * 32 * part + l * token, 32 * part, token, {N, 32 * token});
    });
    llama("heads-to-tokens", [](auto &g, auto l, auto i, auto n) {
        g.add(l, i * n * part, part, head, {N, head}, {H, N * head});
    });
    llama("transposed-v", [](auto &g, auto l, auto i, auto n) {
        if (i % 2 == 0) g.add(l, i * n * part, part, part);
        else g.add(l, i * n * part, N * 2, N * 2, {token / 2, n * N * 2});
    });

    // DeepSeek-V3's MLA in bf16: 61 layers of a latent of 512 and a position part of 64.
    constexpr uint64_t latent = 1024, position = 128, entry = latent + position, layer = N * entry;
    const auto mla = [&](std::string name, Part planes) { add("mla " + name, 61, 1, layer, planes); };
    mla("contiguous", [](auto &g, auto l, auto i, auto) { g.add(l, i * layer, 61 * layer, layer); });
    mla("per-layer", [](auto &g, auto l, auto i, auto n) { g.add(l, i * n * layer, layer, layer); });
    mla("token-major",
        [](auto &g, auto l, auto i, auto) { g.add(l, i * entry, 61 * layer, entry, {N, 61 * entry}); });
    mla("split", [](auto &g, auto l, auto i, auto n) {
        g.add(l, i * latent, N * 61 * latent, latent, {N, 61 * latent});
        g.add(l, n * N * 61 * latent + i * position, N * 61 * position, position, {N, 61 * position});
    });
    return all;
}

// Saves and loads one pool, as an engine would: submit, then wait.
class Engine {
public:
    Engine(const kvloft::Store &store, const Geometry &geometry, uint64_t region)
        : store_(store),
          pages_(geometry.pages),
          pool_(store, placed(geometry.planes, region), pages_.size()),
          cache_(kvloft::Cache::open(kvloft::Identity().add("geometry", geometry.name),
                                     kvloft::CacheOptions().block_tokens(block_tokens).store(store))),
          sequence_(cache_.sequence(std::vector<uint32_t>(pages_.size() * block_tokens + 1, 7))) {}

    double save_seconds() const {
        store_.purge_prefix("");
        return seconds([&] { complete(pool_.save(cache_, sequence_, pages_)); });
    }
    double load_seconds(bool by_layers = false) const {
        kvloft::LoadOptions options;
        options.by_layers = by_layers;
        return seconds([&] { complete(pool_.load(cache_, cache_.acquire(sequence_), pages_, options)); });
    }

private:
    static std::vector<kvloft::Plane> placed(std::vector<kvloft::Plane> planes, uint64_t region) {
        for (auto &plane : planes) plane.region = region;
        return planes;
    }
    void complete(const kvloft::Transfer &transfer) const {
        transfer.operation().wait();
        require(transfer.finish().n_copied == pages_.size(), "a transfer stopped short");
    }

    const kvloft::Store &store_;
    std::vector<uint32_t> pages_;
    kvloft::Pool pool_;
    kvloft::Cache cache_;
    kvloft::Sequence sequence_;
};

inline kvloft::Store connect_store(const std::string &directory, uint64_t total_bytes,
                                   uint32_t copy_threads) {
    const auto size = std::to_string(total_bytes + total_bytes / 16 + (8 << 20));
    return kvloft::Store::connect(
        directory + "/store?size=" + size,
        kvloft::StoreOptions().copy_threads(copy_threads).timeout(std::chrono::minutes(5)));
}

// Every word of a pool differs from every other.
inline uint64_t word_at(uint64_t index) { return (index + 1) * 0x9e3779b97f4a7c15; }

inline void write_pattern(char *memory, uint64_t size) {
    for (uint64_t index = 0; index < size / 8; index++)
        reinterpret_cast<uint64_t *>(memory)[index] = word_at(index);
}

inline void require_pattern(const char *memory, uint64_t size) {
    uint64_t wrong = 0;
    for (uint64_t index = 0; index < size / 8; index++)
        wrong |= reinterpret_cast<const uint64_t *>(memory)[index] ^ word_at(index);
    require(wrong == 0, "a load gave other bytes than were saved");
}

// Runs the sides in turn, and gives each one's median in GB/s.
inline std::vector<double> rates(uint64_t bytes, int rounds,
                                 const std::vector<std::function<double()>> &sides) {
    std::vector<std::vector<double>> samples(sides.size());
    for (int round = 0; round < rounds; round++)
        for (size_t side = 0; side < sides.size(); side++)
            samples[side].push_back(bytes / sides[side]() / 1e9);
    std::vector<double> medians;
    for (const auto &side : samples) medians.push_back(median(side));
    return medians;
}

}  // namespace bench

#endif
