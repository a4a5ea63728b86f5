// Match and acquire with three spaces against one, with 100,000 blocks cached. Operand: a directory on tmpfs.
#include <kvloft/kvloft.hpp>
#include <numeric>
#include <random>

#include "../common/bench.hpp"

namespace {

using kvloft::Space;
using Numbers = std::vector<uint32_t>;

constexpr uint32_t n_blocks = 100000, block_tokens = 16, window_blocks = 64, interval_blocks = 128;
enum : uint32_t { kv, window, recurrent };

kvloft::CacheOptions options(bool is_hybrid) {
    auto options = kvloft::CacheOptions().block_tokens(block_tokens).space(Space(KVLOFT_SPACE_PAGED));
    if (is_hybrid)
        options.space(Space(KVLOFT_SPACE_WINDOW).window_tokens(window_blocks * block_tokens))
            .space(Space(KVLOFT_SPACE_RECURRENT).checkpoint_interval(interval_blocks * block_tokens));
    return options;
}

// Prompts with nothing in common, whose last blocks are the last boundary.
std::vector<Numbers> prompts(uint32_t blocks) {
    std::vector<Numbers> all(n_blocks / blocks, Numbers(blocks * block_tokens + 1));
    std::minstd_rand random(blocks);
    for (auto &prompt : all) std::generate(prompt.begin(), prompt.end(), std::ref(random));
    return all;
}

// Calls `put` with a space and a range of blocks, for all that an engine would publish of a prompt.
template <class Put>
void publish(uint32_t blocks, bool is_hybrid, Put put) {
    for (uint32_t first = 0, end; first < blocks; first = end) {
        end = std::min(blocks, first + interval_blocks);
        put(kv, first, end);
        if (!is_hybrid) continue;
        put(window, std::max(first, end - std::min(end, window_blocks)), end);
        put(recurrent, end - 1, end);
    }
}

kvloft::ResidentCache resident(const std::vector<Numbers> &all, bool is_hybrid) {
    kvloft::ResidentCache cache(kvloft::Identity().add("weights", "bench"), options(is_hybrid),
                                kvloft::ResidentOptions(n_blocks));
    uint32_t next[3] = {};
    for (const auto &prompt : all) {
        auto sequence = cache.sequence(prompt);
        publish(prompt.size() / block_tokens, is_hybrid, [&](uint32_t space, uint32_t first, uint32_t end) {
            Numbers pages(end - first);
            for (uint32_t &page : pages) page = next[space]++;
            bench::require(
                cache.publish_pages(sequence, first, pages, {1, 0, {}, space}).n_stored == pages.size(),
                "a publish");
        });
    }
    return cache;
}

kvloft::Cache stored(const std::vector<Numbers> &all, bool is_hybrid, const kvloft::Store &store) {
    auto cache =
        kvloft::Cache::open(kvloft::Identity().add("weights", "bench"), options(is_hybrid).store(store));
    for (const auto &prompt : all) {
        const auto sequence = cache.sequence(prompt);
        publish(prompt.size() / block_tokens, is_hybrid, [&](uint32_t space, uint32_t first, uint32_t end) {
            for (uint32_t block = first; block < end; block++)
                bench::require(
                    cache.publish(sequence, block, "x", 1, {{space, 0}, 0, {}}) == KVLOFT_PUBLISH_STORED,
                    "a publish");
        });
    }
    return cache;
}

// Microseconds for a match, an acquire and its release. The keys are made off the clock.
double request_time(const kvloft::Cache &cache, const std::vector<Numbers> &requests, size_t n_tokens) {
    std::vector<kvloft::Sequence> sequences;
    for (const auto &prompt : requests)
        sequences.push_back(cache.sequence(prompt)), sequences.back().key(prompt.size() / block_tokens - 1);
    const double seconds = bench::seconds([&] {
        for (const auto &sequence : sequences)
            bench::require(
                cache.match(sequence).n_tokens == n_tokens && cache.acquire(sequence).tokens() == n_tokens,
                "a match");
    });
    return seconds * 1e6 / sequences.size();
}

}  // namespace

int main(int argc, char **argv) {
    const bench::Flags flags(argc, argv);
    bench::Report report(flags);
    const auto store = kvloft::Store::connect(flags.operands.at(0) + "/spaces?size=2GiB&objects=450000");
    for (const bool is_resident : {true, false}) {
        for (const uint32_t blocks : {16, 250, 2000}) {
            const std::string name =
                (is_resident ? "resident, " : "stored, ") + std::to_string(blocks * block_tokens) + " tokens";
            if (!flags.wants(name)) continue;
            store.purge_prefix("");
            const auto all = prompts(blocks);
            const kvloft::Cache caches[] = {is_resident ? resident(all, true) : stored(all, true, store),
                                            is_resident ? resident(all, false) : stored(all, false, store)};
            for (const bool branches : {false, true}) {
                // A request that branches shares three quarters of a prompt, and goes back to a checkpoint.
                const uint32_t shared = branches ? blocks * 3 / 4 : blocks;
                const uint32_t resumed[] = {branches ? shared / interval_blocks * interval_blocks : blocks,
                                            shared};
                auto requests = all;
                std::shuffle(requests.begin(), requests.end(), std::minstd_rand());
                for (auto &prompt : requests) prompt[shared * block_tokens]++;
                std::vector<double> times[2];
                for (int round = 0; round < (flags.quick ? 5 : 15); round++)
                    for (const int side : {0, 1})
                        times[side].push_back(
                            request_time(caches[side], requests, resumed[side] * block_tokens));
                report.row(name + (branches ? ", a branch" : ", all cached"), "us", bench::median(times[0]),
                           bench::median(times[1]), "one-space", bench::Better::Lower);
            }
        }
    }
}
