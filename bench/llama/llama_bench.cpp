// usage: llama_bench MODEL.gguf TMPFS_DIR [FLAG...]. docs/llama.md has the method.
#include <kvloft/llama.hpp>

#include <functional>
#include <optional>
#include <random>

#include "../common/bench.hpp"

namespace {

using bench::require;
using kvloft::llama::Adapters;
using kvloft::llama::PromptCache;

constexpr size_t cached_tokens = 2048, new_tokens = 64;

llama_context_params context_params() {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = 4096;
    params.n_batch = cached_tokens;
    params.n_ubatch = 256;
    params.n_threads = params.n_threads_batch = 2;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    params.kv_unified = true;
    params.n_seq_max = 2;
    return params;
}

class Bench {
public:
    explicit Bench(const bench::Flags &flags)
        : flags_(flags),
          report_(flags),
          origin_(flags.operands[0], llama_model_default_params(), context_params()),
          url_(flags.operands[1] + "/store?size=256MiB"),
          state_file_(flags.operands[1] + "/state"),
          model_(llama_model_load_from_file(origin_.paths[0].c_str(), origin_.model), llama_model_free),
          ctx_(model_ ? llama_init_from_model(model_.get(), origin_.context) : nullptr, llama_free) {
        require(ctx_ != nullptr, "cannot load the model");
        std::mt19937 random(1);
        for (llama_token &token : prompt_) token = random() % n_vocab();
        connect();
    }

    void run() {
        const double cold_ms = fill();
        if (flags_.wants("first token")) first_token(cold_ms);
        restore("restore 2048 tokens", "state-file", Connection::Kept);
        restore("restore 2048 tokens, new connection", "report:state-file", Connection::New);
        connect(kvloft::StoreOptions().copy_threads(1));
        restore("restore 2048 tokens, one thread", "report:state-file", Connection::Kept);
    }

private:
    enum class Connection { Kept, New };

    size_t n_vocab() const { return llama_vocab_n_tokens(llama_model_get_vocab(model_.get())); }
    void empty() { llama_memory_seq_rm(llama_get_memory(ctx_.get()), 0, -1, -1); }

    // A new mapping of the store, none of whose pages this process has touched.
    void connect(const kvloft::StoreOptions &options = {}) {
        empty();
        cache_.reset();
        cache_.emplace(kvloft::Store::connect(url_, options), ctx_.get(), origin_);
    }

    // Each side starts from an empty sequence.
    double milliseconds(const std::function<void()> &work) {
        empty();
        return 1e3 * bench::seconds(work);
    }

    std::vector<float> logits() const {
        const float *values = llama_get_logits_ith(ctx_.get(), -1);
        return {values, values + n_vocab()};
    }

    std::vector<uint8_t> state() const {
        std::vector<uint8_t> bytes(llama_state_seq_get_size(ctx_.get(), 0));
        llama_state_seq_get_data(ctx_.get(), bytes.data(), bytes.size(), 0);
        return bytes;
    }

    void prefill_without_kvloft() {
        require(llama_decode(ctx_.get(), llama_batch_get_one(prompt_.data(), cached_tokens)) == 0 &&
                    llama_decode(ctx_.get(), llama_batch_get_one(&prompt_[cached_tokens], new_tokens)) == 0,
                "cannot decode");
        cold_logits_ = logits();
    }

    std::vector<float> resume(size_t expected) {
        require(cache_->restore(0, prompt_, Adapters::none()) == expected, "restored another length");
        require(cache_->prefill(0) == 0, "cannot prefill");
        return logits();
    }

    // Fills the store and the state file, and gives the time of a miss.
    double fill() {
        const double miss_ms = milliseconds([&] { resume(0); });
        cache_->trim(0, cached_tokens);
        state_ = state();
        require(llama_state_seq_save_file(ctx_.get(), state_file_.c_str(), 0, prompt_.data(), cached_tokens),
                "cannot save the state file");
        return miss_ms;
    }

    void first_token(double miss_ms) {
        std::vector<double> cold, warm;
        for (int round = 0; round < (flags_.quick ? 1 : 3); round++) {
            cold.push_back(milliseconds([&] { prefill_without_kvloft(); }));
            for (int repeat = 0; repeat < 3; repeat++) {
                std::vector<float> resumed;
                connect();
                warm.push_back(milliseconds([&] { resumed = resume(cached_tokens); }));
                require(resumed == cold_logits_, "warm and cold logits differ");
            }
        }
        row("first token, 2048 cached + 64 new", bench::median(warm), bench::median(cold), "cold");
        row("first token, miss and publish", miss_ms, bench::median(cold), "report:cold");
    }

    void restore(const std::string &name, const char *against, Connection connection) {
        if (!flags_.wants(name)) return;
        std::vector<llama_token> tokens(cached_tokens);
        size_t n_restored = 0;
        const std::function<void()> sides[] = {
            [&] { n_restored = cache_->restore(0, prompt_, Adapters::none()); },
            [&] {
                llama_state_seq_load_file(ctx_.get(), state_file_.c_str(), 0, tokens.data(), tokens.size(),
                                          &n_restored);
            }};
        std::vector<double> times[2];
        for (int round = 0; round < (flags_.quick ? 21 : 61); round++) {
            if (connection == Connection::New) connect();
            for (int side : {round % 2, 1 - round % 2}) {
                n_restored = 0;
                times[side].push_back(milliseconds(sides[side]));
                require(n_restored == cached_tokens, "restored another length");
            }
        }
        for (const auto &side : sides) {
            llama_memory_clear(llama_get_memory(ctx_.get()), true);
            side();
            require(state() == state_, "restored other bytes");
        }
        row(name, bench::median(times[0]), bench::median(times[1]), against);
    }

    void row(const std::string &name, double ours, double peer, const char *against) {
        report_.row(name, "ms", ours, peer, against, bench::Better::Lower);
    }

    const bench::Flags &flags_;
    bench::Report report_;
    const kvloft::llama::Origin origin_;
    const std::string url_, state_file_;
    const std::unique_ptr<llama_model, decltype(&llama_model_free)> model_;
    const std::unique_ptr<llama_context, decltype(&llama_free)> ctx_;
    std::optional<PromptCache> cache_;
    std::vector<llama_token> prompt_ = std::vector<llama_token>(cached_tokens + new_tokens);
    std::vector<float> cold_logits_;
    std::vector<uint8_t> state_;
};

void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

}  // namespace

int main(int argc, char **argv) try {
    const bench::Flags flags(argc, argv);
    require(flags.operands.size() == 2, "usage: llama_bench MODEL.gguf TMPFS_DIR [FLAG...]");
    require(flags.trace.empty(), "this benchmark takes no trace");
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    Bench(flags).run();
} catch (const std::exception &error) {
    require(false, error.what());
}
