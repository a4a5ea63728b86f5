// Pools and snapshots against loops of memcpy over the same runs.
#include <numeric>

#include "api.hpp"

namespace api {
namespace {

constexpr uint32_t block = 24;

// One tensor of [part][page] for each layer, of which half the pages are used, in no order.
struct Engine {
    Engine(const std::string &directory, uint32_t used, uint32_t layers, size_t part)
        : n_layers(layers),
          part_bytes(part),
          size(used * n_layers * 2 * part),
          input(" " + std::to_string(used) + " x " + size_name(size / used)),
          memory(2 * size),
          packed(size + KVLOFT_ENVELOPE_BYTES),
          store(kvloft::Store::connect(directory + "/pages?size=96MiB")),
          cache(kvloft::Cache::open(model(), kvloft::CacheOptions().block_tokens(block).store(store))),
          pool(store, KVLOFT_ORDER_LAYER_PART_PAGE, tensors(),
               {2 * used, n_layers, 2, part, KVLOFT_ELEMENT_BF16}),
          tokens(random_tokens(used * block + 1, 1)),
          pages(2 * used) {
        std::iota(pages.begin(), pages.end(), 0);
        std::shuffle(pages.begin(), pages.end(), std::mt19937(1));
        spare.assign(pages.begin() + used, pages.end());
        pages.resize(used);
        // Finite values, as a model's are.
        for (size_t at = 1; at < memory.size(); at += 2)
            memory.data()[at] = (memory.data()[at] & 0x81) | 0x3e;
    }

    std::vector<kvloft_tensor> tensors() const {
        const uint64_t region = store.register_region(memory.data(), memory.size());
        std::vector<kvloft_tensor> all;
        for (size_t layer = 0; layer < n_layers; layer++)
            all.push_back({region, memory.size() / n_layers * layer});
        return all;
    }

    // `work` gets each run in stored order: where its plane starts, the index of its page, and its place when
    // packed.
    template <class Work>
    Side plain(Work work) const {
        return {"memcpy", [this, work] {
                    char *place = packed.data();
                    for (size_t index = 0; index < pages.size(); index++)
                        for (size_t plane = 0; plane < 2 * n_layers; plane++, place += part_bytes)
                            work(memory.data() + plane * 2 * pages.size() * part_bytes, index, place);
                    return pages.size();
                }};
    }
    Side gather() const {
        return plain([this](char *plane, size_t index, char *place) {
            std::memcpy(place, plane + pages[index] * part_bytes, part_bytes);
        });
    }
    Side scatter() const {
        return plain([this](char *plane, size_t index, char *place) {
            std::memcpy(plane + pages[index] * part_bytes, place, part_bytes);
        });
    }

    template <class Request>
    Request request() const {
        auto request = sized<Request>();
        request.pool = pool.handle();
        request.pages = pages.data();
        request.n_pages = pages.size();
        return request;
    }

    const uint32_t n_layers;
    const size_t part_bytes, size;
    const std::string input;
    const Buffer memory, packed;
    const kvloft::Store store;
    const kvloft::Cache cache;
    const kvloft::Pool pool;
    const Tokens tokens;
    std::vector<uint32_t> pages, spare;
};

void time_transfers(Bench &bench, const Engine &e) {
    const auto sequence = e.cache.sequence(e.tokens);
    auto result = sized<kvloft_transfer_result>();
    const auto save_c = [&] {
        auto request = e.request<kvloft_save_request>();
        request.sequence = sequence.handle();
        return check(kvloft_cache_save(e.cache.handle(), &request, &result, nullptr)), result.n_copied;
    };
    const auto save = [&] { return e.pool.save(e.cache, sequence, e.pages).finish().n_copied; };
    const auto empty = [&] { e.store.purge_prefix(""); };
    bench.compare("pool save" + e.input, {{"C", save_c, empty}, {"C++", save, empty}, e.gather()});

    save();
    const auto lease = e.cache.acquire(sequence);
    const auto load_c = [&] {
        auto request = e.request<kvloft_load_request>();
        request.lease = lease.match().lease;
        return check(kvloft_cache_load(e.cache.handle(), &request, &result, nullptr, nullptr)), result.n_good;
    };
    const auto load = [&] { return e.pool.load(e.cache, lease, e.pages).finish().n_good; };
    bench.compare("pool load" + e.input, {{"C", load_c}, {"C++", load}, e.scatter()});

    const size_t count = e.pages.size();
    const auto copy_c = [&] {
        const kvloft_copy_request request{
            sizeof request, 0,     e.pool.handle(), e.pages.data(), e.pool.handle(),
            e.spare.data(), count, nullptr};
        return check(kvloft_pool_copy(&request, nullptr)), count;
    };
    bench.compare("pool copy" + e.input,
                  {{"C", copy_c},
                   {"C++", [&] { return e.pool.copy_to(e.pages, e.pool, e.spare).wait(), count; }},
                   e.plain([&](char *plane, size_t index, char *) {
                       std::memcpy(plane + e.spare[index] * e.part_bytes,
                                   plane + e.pages[index] * e.part_bytes, e.part_bytes);
                   })});

    const size_t runs = 2 * e.n_layers;
    kvloft::Descriptors list(count * runs);
    const auto describe_c = [&] {
        kvloft_view *view;
        size_t listed;
        check(kvloft_pool_view(e.pool.handle(), e.pages.data(), count, KVLOFT_ALL_LAYERS,
                               KVLOFT_VIEW_READ_ONLY, &view));
        check(kvloft_nixl_descriptors(view, KVLOFT_NIXL_DRAM, list.data(), list.size(), &listed));
        return check(kvloft_view_release(view)), listed / runs;
    };
    auto next = list.begin();
    Side by_hand = e.plain([&](char *plane, size_t index, char *) {
        *next++ = {reinterpret_cast<size_t>(plane) + e.pages[index] * e.part_bytes, e.part_bytes, 0};
    });
    by_hand.name = "loop", by_hand.prepare = [&] { next = list.begin(); };
    bench.compare(
        "pool descriptors" + e.input,
        {{"C", describe_c},
         {"C++", [&] { return e.pool.view(e.pages).nixl_descriptors(KVLOFT_NIXL_DRAM).size() / runs; }},
         by_hand});
}

void time_snapshots(Bench &bench, const Engine &e, const std::string &name, uint32_t encoding) {
    const size_t count = e.pages.size();
    auto sequence = e.cache.sequence(e.tokens);
    sequence.advance(KVLOFT_STEP_PREFILL, 0, count * block);
    const auto resumed = e.cache.sequence(e.tokens);
    const kvloft::Span<uint8_t> buffer(reinterpret_cast<uint8_t *>(e.packed.data()), e.packed.size());
    const auto state_of = [&](const kvloft::Sequence &whose) {
        return kvloft::SpaceState(e.cache, whose).pages(e.pool, e.pages);
    };

    const auto snapshot_c = [&] {
        auto request = e.request<kvloft_export_request>();
        auto info = sized<kvloft_export_info>();
        request.sequence = sequence.handle();
        request.encoding = encoding;
        check(kvloft_export_size(e.cache.handle(), &request, &info));
        request.generation = info.generation;
        request.buffer = buffer.data();
        request.buffer_size = buffer.size();
        return check(kvloft_export(e.cache.handle(), &request, nullptr)), info.n_pages;
    };
    const auto snapshot = [&] {
        const auto state = state_of(sequence);
        const auto sizing = state.size(encoding);
        return state.snapshot(sizing, buffer).wait(), sizing.n_pages;
    };
    bench.compare("snapshot export " + name + e.input, {{"C", snapshot_c}, {"C++", snapshot}, e.gather()});

    const auto restore_c = [&] {
        auto request = e.request<kvloft_import_request>();
        request.sequence = resumed.handle();
        request.buffer = buffer.data();
        request.buffer_size = buffer.size();
        return check(kvloft_import(e.cache.handle(), &request, nullptr)), count;
    };
    Side scatter = e.scatter();
    scatter.prepare = e.gather().run;
    bench.compare("snapshot import " + name + e.input,
                  {{"C", restore_c, snapshot_c},
                   {"C++", [&] { return state_of(resumed).restore(buffer).wait(), count; }, snapshot_c},
                   scatter});
}

std::array<Engine, 2> engines(const Bench &bench) {
    return {Engine(bench.memory, 3, 11, 1'536), Engine(bench.memory, 77, 27, 13'824)};
}

}  // namespace

void pool_group(Bench &bench) {
    for (const Engine &engine : engines(bench)) time_transfers(bench, engine);
}

void snapshot_group(Bench &bench) {
    for (const Engine &engine : engines(bench)) {
        time_snapshots(bench, engine, "lossless", KVLOFT_ENCODING_LOSSLESS);
        time_snapshots(bench, engine, "q8", KVLOFT_ENCODING_Q8);
    }
}

}  // namespace api
