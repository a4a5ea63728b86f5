// A cache-aware router in front of four stand-in engines. It sends each turn of some conversations to the
// worker that kvloft picks, and then does the same in rotation, to compare how much is prefilled.
//
// A router in front of vLLM or SGLang passes each message of an engine's event socket to Index::apply,
// where this one calls Index::insert.
#include <cstdio>
#include <kvloft/kvloft.hpp>
#include <random>
#include <vector>

namespace {

constexpr uint32_t kBlockTokens = 16;
constexpr size_t kWorkers = 4, kConversations = 25, kTurns = 8;

// Returns the share of prompt tokens that had to be prefilled.
double serve(bool cache_aware) {
    auto index = kvloft::Index::open(kBlockTokens);
    std::vector<kvloft::Candidate> workers(kWorkers);
    for (size_t id = 0; id < kWorkers; id++) workers[id].worker_id = id;

    std::mt19937 random(1);
    std::vector<std::vector<uint32_t>> conversations(kConversations, std::vector<uint32_t>(256, 1));
    size_t prompted = 0, prefilled = 0;
    for (size_t request = 0; request < kConversations * kTurns; request++) {
        auto &tokens = conversations[request % kConversations];
        for (size_t count = 0; count < 20 * kBlockTokens; count++) tokens.push_back(random() % 32000);

        kvloft::Span<const kvloft::Candidate> allowed = workers;
        if (!cache_aware) allowed = {&workers[request % kWorkers], 1};
        kvloft::Choice choice = index.route(tokens, allowed, kvloft::Selection(request));

        size_t missing = tokens.size() - choice.overlap.device_blocks * kBlockTokens;
        prompted += tokens.size();
        prefilled += missing;
        for (auto &worker : workers) worker.prefill_tokens -= worker.prefill_tokens / 4;
        workers[choice.overlap.worker_id].prefill_tokens += missing;

        // The engine now holds every block. Its ids may be any numbers that name them.
        auto ids = kvloft::Prompt(tokens).chain_hashes(kBlockTokens);
        index.insert(choice.overlap.worker_id, std::nullopt, ids, tokens);
    }
    return static_cast<double>(prefilled) / prompted;
}

}  // namespace

int main() try {
    double in_rotation = serve(false), cache_aware = serve(true);
    std::printf("prefilled in rotation: %.0f%% of prompt tokens\n", 100 * in_rotation);
    std::printf("prefilled with kvloft: %.0f%% of prompt tokens\n", 100 * cache_aware);
    return cache_aware < in_rotation ? 0 : 1;
} catch (const kvloft::Error &error) {
    std::fprintf(stderr, "router: %s\n", error.what());
    return 2;
}
