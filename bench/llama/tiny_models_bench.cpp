// Restores each tiny model's 2,048 tokens, against llama.cpp's state file. docs/llama.md has the method.
//
// usage: tiny_models_bench MODELS_DIR TMPFS_DIR [FLAG...]
#include <kvloft/llama.hpp>

#include <filesystem>
#include <functional>
#include <random>

#include "../common/bench.hpp"

namespace {

using bench::require;

constexpr size_t cached_tokens = 2048;

struct Case {
    const char *name, *model;
    bool swa_full;
};

llama_context_params context_params(const Case &of, bool is_unified) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = 4096;
    params.n_batch = cached_tokens;
    params.n_ubatch = 256;
    params.n_threads = params.n_threads_batch = 1;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    params.kv_unified = is_unified;
    params.n_seq_max = is_unified ? 2 : 1;
    params.swa_full = of.swa_full;
    return params;
}

void measure(const bench::Flags &flags, bench::Report &report, const Case &of, bool is_unified) {
    const std::string name = std::string("restore ") + of.name + (is_unified ? ", unified" : "");
    if (!flags.wants(name)) return;
    const kvloft::llama::Origin origin(flags.operands[0] + "/" + of.model + ".gguf",
                                       llama_model_default_params(), context_params(of, is_unified));
    const std::unique_ptr<llama_model, decltype(&llama_model_free)> model(
        llama_model_load_from_file(origin.paths[0].c_str(), origin.model), llama_model_free);
    const std::unique_ptr<llama_context, decltype(&llama_free)> ctx(
        model ? llama_init_from_model(model.get(), origin.context) : nullptr, llama_free);
    require(ctx != nullptr, "cannot load the model");
    const llama_memory_t memory = llama_get_memory(ctx.get());
    const size_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model.get()));
    std::mt19937 random(1);
    std::vector<llama_token> prompt(cached_tokens + 1), tokens(cached_tokens);
    for (llama_token &token : prompt) token = random() % n_vocab;

    const auto store = kvloft::Store::connect(flags.operands[1] + "/tiny-store?size=64MiB");
    store.purge_prefix("kv1/");
    kvloft::llama::PromptCache cache(store, ctx.get(), origin);
    const auto restore = [&] { return cache.restore(0, prompt, kvloft::llama::Adapters::none()); };
    require(restore() == 0 && cache.prefill(0) == 0, "cannot fill the store");

    const std::string file = flags.operands[1] + "/tiny-state";
    llama_memory_clear(memory, true);
    require(llama_decode(ctx.get(), llama_batch_get_one(prompt.data(), cached_tokens)) == 0 &&
                llama_state_seq_save_file(ctx.get(), file.c_str(), 0, prompt.data(), cached_tokens),
            "cannot save the state file");
    const auto load_file = [&] {
        size_t n_tokens = 0;
        llama_state_seq_load_file(ctx.get(), file.c_str(), 0, tokens.data(), tokens.size(), &n_tokens);
        return n_tokens;
    };
    const auto next_logits = [&] {
        require(llama_decode(ctx.get(), llama_batch_get_one(&prompt.back(), 1)) == 0, "cannot decode");
        const float *logits = llama_get_logits_ith(ctx.get(), -1);
        return std::vector<float>(logits, logits + n_vocab);
    };
    const std::vector<float> cold = next_logits();

    const std::function<size_t()> sides[] = {restore, load_file};
    std::vector<double> times[2];
    for (int round = 0; round < (flags.quick ? 51 : 301); round++) {
        for (int side : {round % 2, 1 - round % 2}) {
            llama_memory_seq_rm(memory, 0, -1, -1);
            size_t n_restored = 0;
            times[side].push_back(1e3 * bench::seconds([&] { n_restored = sides[side](); }));
            require(n_restored == cached_tokens, "restored another length");
        }
    }
    llama_memory_clear(memory, true);
    require(restore() == cached_tokens && next_logits() == cold, "warm and cold logits differ");

    const auto row = [&](const char *metric, double ours, double peer) {
        report.row(name, metric, ours, peer, "report:state-file", bench::Better::Lower);
    };
    row("ms", bench::median(times[0]), bench::median(times[1]));
    row("bytes", store.stats().object_bytes, std::filesystem::file_size(file));
}

void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

}  // namespace

int main(int argc, char **argv) try {
    const bench::Flags flags(argc, argv);
    require(flags.operands.size() == 2, "usage: tiny_models_bench MODELS_DIR TMPFS_DIR [FLAG...]");
    require(flags.trace.empty(), "this benchmark takes no trace");
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    bench::Report report(flags);
    for (const Case &of : {Case{"dense", "dense", false},
                           {"window", "window", false},
                           {"window, swa_full", "window", true},
                           {"recurrent", "recurrent", false},
                           {"hybrid", "hybrid", false}})
        for (const bool is_unified : {true, false}) measure(flags, report, of, is_unified);
} catch (const std::exception &error) {
    require(false, error.what());
}
