// A toy paged engine with a tensor for each layer, a list of free pages, and no prefix tree of its own.
// It serves a prompt and exits. Run it again with the other layout, and it resumes from the store:
//
//   paged '/dev/shm/kv?size=256MiB' part-page 600
//   paged '/dev/shm/kv?size=256MiB' page-part 1000
//
// With a number of chats, it serves their turns in random order. Six of these do not fit in its pages:
//
//   paged '/dev/shm/kv?size=256MiB' part-page 800 6
#include <cinttypes>
#include <cstdio>
#include <numeric>
#include <optional>
#include <random>

#include "memory.hpp"

namespace {

constexpr uint32_t n_layers = 8, n_pages = 256, block_tokens = 16;
// One layer's keys or values for one block: 8 heads of 128 in bf16.
constexpr size_t part_bytes = block_tokens * 8 * 128 * 2, page_bytes = n_layers * 2 * part_bytes;
constexpr long turns = 3, turn_tokens = 40;

using Numbers = std::vector<uint32_t>;
using Part = std::array<uint64_t, part_bytes / 8>;

// In blocks.
struct Totals {
    size_t resident = 0, loaded = 0, prefilled = 0, evicted = 0;
    uint64_t output = 0;
};

class Engine {
public:
    Engine(HostMemory &memory, const std::string &url, uint32_t order)
        : memory_(memory),
          order_(order),
          store_(kvloft::Store::connect(url)),
          pool_(store_, order, tensors(), {n_pages, n_layers, 2, part_bytes, KVLOFT_ELEMENT_BF16}),
          // The identity has the order of a stored block's elements, and nothing about the pool's strides.
          cache_(kvloft::Identity()
                     .add("weights", "toy")
                     .add("kv", "bf16")
                     .add("block", "layer,part,token,head,dim"),
                 kvloft::CacheOptions().block_tokens(block_tokens).store(store_),
                 kvloft::ResidentOptions(pool_).offload(KVLOFT_OFFLOAD_WRITE_THROUGH)),
          free_(n_pages) {
        // An allocator hands out pages in any order.
        std::iota(free_.begin(), free_.end(), 0);
        std::shuffle(free_.begin(), free_.end(), std::random_device());
    }

    void serve(const Numbers &prompt) {
        auto sequence = cache_.sequence(prompt);
        auto lease = cache_.acquire(sequence);
        const size_t resident = lease.match().resident_tokens / block_tokens, stored = lease.parts();
        Numbers own = allocate(prompt.size() / block_tokens - resident);

        kvloft::LoadOptions by_layers;
        by_layers.by_layers = true;
        std::optional<kvloft::Transfer> load;
        if (stored) load.emplace(pool_.load(cache_, lease, {own.data(), stored}, by_layers));
        lease.consume(sequence);
        Numbers pages = sequence.pages();
        pages.insert(pages.end(), own.begin(), own.end());

        uint64_t output = forward(prompt, pages, resident + stored, load ? &*load : nullptr);
        // The signals were provisional. Only this count says what the output may rest on.
        const size_t loaded = load ? load->finish().n_good : 0;
        if (loaded < stored) output = forward(prompt, pages, resident + loaded, nullptr);
        memory_.synchronize();

        const auto placed = cache_.publish_pages(sequence, resident, own);
        free_.insert(free_.end(), placed.freed.begin(), placed.freed.end());
        free_.insert(free_.end(), own.end() - placed.n_refused, own.end());
        totals_.resident += resident;
        totals_.loaded += loaded;
        totals_.prefilled += own.size() - loaded;
        totals_.output = mix(totals_.output, output);
    }

    const Totals &finish() {
        store_.flush();
        return totals_;
    }

private:
    Numbers allocate(size_t count) {
        // Pages that are still being written through cannot be evicted yet.
        for (bool may_wait = false; free_.size() < count; may_wait = true) {
            if (may_wait) store_.flush();
            const size_t lacking = count - free_.size();
            const auto evicted = cache_.evict_pages(lacking * page_bytes, lacking);
            free_.insert(free_.end(), evicted.pages.begin(), evicted.pages.end());
            totals_.evicted += evicted.pages.size();
        }
        Numbers pages(free_.end() - count, free_.end());
        free_.resize(free_.size() - count);
        return pages;
    }

    std::vector<kvloft_tensor> tensors() {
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
    kvloft::Pool pool_;
    kvloft::ResidentCache cache_;
    Numbers free_;
    Totals totals_;
};

}  // namespace

int main(int argc, char **argv) try {
    const std::string layout = argc == 4 || argc == 5 ? argv[2] : "";
    const long n_tokens = layout.empty() ? 0 : std::atol(argv[3]),
               n_chats = argc == 5 ? std::atol(argv[4]) : 1;
    const long most_tokens = n_pages * block_tokens - turns * turn_tokens;
    if ((layout != "part-page" && layout != "page-part") || n_tokens < 1 || n_tokens > most_tokens ||
        n_chats < 1 || n_chats > 1000) {
        std::fprintf(
            stderr,
            "usage: paged URL part-page|page-part TOKENS [CHATS], with 1 to %ld tokens and 1 to 1000 chats\n",
            most_tokens);
        return 2;
    }
    const auto memory = best_memory();
    Engine engine(*memory, argv[1],
                  layout == "page-part" ? KVLOFT_ORDER_LAYER_PAGE_PART : KVLOFT_ORDER_LAYER_PART_PAGE);
    Numbers chats(n_chats);
    std::iota(chats.begin(), chats.end(), 1);
    std::minstd_rand arrivals;
    for (long turn = 0; turn < (argc == 5 ? turns : 1); turn++) {
        std::shuffle(chats.begin(), chats.end(), arrivals);
        for (const uint32_t chat : chats) {
            Numbers prompt(n_tokens + turn * turn_tokens);
            std::generate(prompt.begin(), prompt.end(), std::minstd_rand(chat));
            engine.serve(prompt);
        }
    }
    const Totals &totals = engine.finish();
    std::printf("%s: %zu blocks resident, %zu loaded, %zu prefilled, %zu evicted; output %016" PRIx64 "\n",
                memory->name(), totals.resident, totals.loaded, totals.prefilled, totals.evicted,
                totals.output);
} catch (const std::exception &error) {
    std::fprintf(stderr, "paged: %s\n", error.what());
    return 1;
}
