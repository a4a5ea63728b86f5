// A toy paged engine with a tensor for each layer. It loads as much of a prompt as the store has,
// prefills the rest, saves it and exits. Run it again with the other layout, and it resumes:
//
//   paged '/dev/shm/kv?size=256MiB' part-page 600
//   paged '/dev/shm/kv?size=256MiB' page-part 1000
#include <cinttypes>
#include <cstdio>
#include <numeric>
#include <random>

#include "memory.hpp"

namespace {

constexpr uint32_t n_layers = 8, n_pages = 256, block_tokens = 16;
// One layer's keys or values for one block: 8 heads of 128 in bf16.
constexpr size_t part_bytes = block_tokens * 8 * 128 * 2;

using Numbers = std::vector<uint32_t>;
using Part = std::array<uint64_t, part_bytes / 8>;

class Engine {
public:
    Engine(HostMemory &memory, const std::string &url, uint32_t order)
        : memory_(memory), order_(order), store_(kvloft::Store::connect(url)),
          // The identity has the order of a stored block's elements, and nothing about the pool's strides.
          cache_(kvloft::Cache::open(kvloft::Identity()
                                         .add("weights", "toy")
                                         .add("kv", "bf16")
                                         .add("block", "layer,part,token,head,dim"),
                                     kvloft::CacheOptions().block_tokens(block_tokens).store(store_))),
          pool_(store_, order, allocate(), {n_pages, n_layers, 2, part_bytes, KVLOFT_ELEMENT_BF16}) {}

    void serve(const Numbers &prompt) {
        // An allocator hands out pages in any order.
        Numbers pages(n_pages);
        std::iota(pages.begin(), pages.end(), 0);
        std::shuffle(pages.begin(), pages.end(), std::random_device());
        pages.resize(prompt.size() / block_tokens);

        const auto sequence = cache_.sequence(prompt);
        size_t loaded = 0;
        uint64_t output = 0;
        if (const auto lease = cache_.acquire(sequence)) {
            kvloft::LoadOptions options;
            options.by_layers = true;
            const auto load = pool_.load(cache_, lease, {pages.data(), lease.parts()}, options);
            output = forward(prompt, pages, lease.parts(), &load);
            // The signals were provisional. Only this count says what the output may rest on.
            loaded = load.finish().n_good;
            if (loaded < lease.parts()) output = forward(prompt, pages, loaded, nullptr);
        } else {
            output = forward(prompt, pages, 0, nullptr);
        }

        kvloft::SaveOptions options;
        options.after_event = memory_.event();
        const auto saved = pool_.save(cache_, sequence, pages, options).finish();
        std::printf("%s: loaded %zu blocks, prefilled %zu, saved %u; output %016" PRIx64 "\n", memory_.name(),
                    loaded, pages.size() - loaded, saved.n_copied, output);
    }

private:
    std::vector<kvloft_tensor> allocate() {
        std::vector<kvloft_tensor> tensors;
        for (char *&layer : layers_) {
            const auto [data, region] = memory_.tensor(store_, 2 * n_pages * part_bytes);
            layer = data;
            tensors.push_back({region, 0});
        }
        return tensors;
    }

    char *place(uint32_t layer, uint32_t page, uint32_t part) const {
        const bool pages_first = order_ == KVLOFT_ORDER_LAYER_PAGE_PART;
        return layers_[layer] + (pages_first ? page * 2 + part : part * n_pages + page) * part_bytes;
    }

    // The model: a block's state follows from its tokens and from all of the layer's state before it.
    uint64_t forward(const Numbers &prompt, const Numbers &pages, size_t cached,
                     const kvloft::Transfer *load) {
        uint64_t output = 0;
        for (uint32_t layer = 0; layer < n_layers; layer++) {
            // A real engine would run other requests here.
            while (load && !memory_.follow(*load, layer)) {
            }
            uint64_t attention = layer;
            for (size_t index = 0; index < 2 * pages.size(); index++) {
                const size_t block = index / 2;
                char *const state = place(layer, pages[block], index % 2);
                Part part;
                if (block < cached) {
                    memory_.read(part.data(), state, part_bytes);
                } else {
                    const auto tokens = prompt.begin() + block * block_tokens;
                    std::generate(
                        part.begin(), part.end(),
                        std::mt19937_64(std::accumulate(tokens, tokens + block_tokens, attention, mix)));
                    memory_.write(state, part.data(), part_bytes);
                }
                attention = std::accumulate(part.begin(), part.end(), attention, mix);
            }
            output = mix(output, attention);
        }
        return output;
    }

    static uint64_t mix(uint64_t state, uint64_t word) { return (state ^ word) * 0x100000001b3; }

    HostMemory &memory_;
    uint32_t order_;
    std::array<char *, n_layers> layers_;
    kvloft::Store store_;
    kvloft::Cache cache_;
    kvloft::Pool pool_;
};

}  // namespace

int main(int argc, char **argv) try {
    const std::string layout = argc == 4 ? argv[2] : "";
    const long n_tokens = argc == 4 ? std::atol(argv[3]) : 0;
    if ((layout != "part-page" && layout != "page-part") || n_tokens < 1 ||
        n_tokens > n_pages * block_tokens) {
        std::fprintf(stderr, "usage: paged URL part-page|page-part TOKENS, with 1 to %u tokens\n",
                     n_pages * block_tokens);
        return 2;
    }
    Numbers prompt(n_tokens);
    std::generate(prompt.begin(), prompt.end(), std::minstd_rand());
    const auto memory = best_memory();
    const uint32_t order =
        layout == "page-part" ? KVLOFT_ORDER_LAYER_PAGE_PART : KVLOFT_ORDER_LAYER_PART_PAGE;
    Engine(*memory, argv[1], order).serve(prompt);
} catch (const std::exception &error) {
    std::fprintf(stderr, "paged: %s\n", error.what());
    return 1;
}
