// What the tests share: a small engine, and a way to run one in a process of its own.
#ifndef KVLOFT_TESTS_ENGINE_HPP
#define KVLOFT_TESTS_ENGINE_HPP

#include "../../c_tests/harness.h"

#include <kvloft/llama.hpp>

#include <filesystem>
#include <functional>
#include <map>

using kvloft::Scope;
using kvloft::llama::Adapters;
using kvloft::llama::Lora;
using kvloft::llama::PromptCache;
using Bytes = std::vector<uint8_t>;
using Prompt = std::vector<llama_token>;

// A test runs in a process of its own, with a directory of its own.
inline std::map<std::string, void (*)()> tests;
#define TEST(name)                                                    \
    static void name();                                               \
    static const bool has_##name = tests.emplace(#name, name).second; \
    static void name()

// Runs the current test again in a new process, where `is_second_process` is true.
bool passes_in_second_process(const std::vector<std::string> &environment = {});
inline bool is_second_process() { return getenv("SECOND_PROCESS"); }
inline std::string scratch(const std::string &name) { return getenv("SCRATCH") + ("/" + name); }
inline std::string tiny(const std::string &name) { return getenv("TINY_MODELS") + ("/" + name + ".gguf"); }

// The linker sends every llama_decode past this count.
inline size_t tokens_decoded = 0;

// The call throws KVLOFT_ERROR_`code`, and the message holds `cause`.
#define THROWS(call, code, cause) CHECK(throws([&] { call; }, KVLOFT_ERROR_##code, cause))
inline bool throws(const std::function<void()> &call, kvloft_status status, const char *cause) {
    try {
        call();
    } catch (const kvloft::Error &error) {
        if (error.status() == status && strstr(error.what(), cause)) return true;
        fprintf(stderr, "threw %d: %s\n", error.status(), error.what());
    }
    return false;
}

constexpr size_t block = 64;

inline Prompt prompt_of(size_t n_tokens, uint64_t seed = 1) {
    Prompt prompt(n_tokens);
    for (llama_token &token : prompt) token = next_random(&seed) % 512;
    return prompt;
}

struct Setup {
    explicit Setup(bool is_unified = true) {
        context.n_ctx = is_unified ? 1024 : 2048;
        context.n_batch = 4 * block;
        context.n_ubatch = options.block_tokens = block;
        context.n_threads = context.n_threads_batch = 1;
        context.n_seq_max = is_unified ? 5 : 4;
        context.kv_unified = is_unified;
        context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    }
    kvloft::llama::Origin origin() const { return {path, model, context}; }

    std::string path = tiny("dense");
    std::string url = scratch("store?size=64MiB");
    llama_model_params model = llama_model_default_params();
    llama_context_params context = llama_context_default_params();
    kvloft::llama::Options options;
};

// llama.cpp with no kvloft.
class Plain {
public:
    explicit Plain(const Setup &setup) : model(llama_model_load_from_file(setup.path.c_str(), setup.model)) {
        CHECK(model && (ctx = llama_init_from_model(model, setup.context)));
        memory = llama_get_memory(ctx);
    }
    Plain(const Plain &) = delete;
    virtual ~Plain() {
        llama_free(ctx);
        llama_model_free(model);
    }

    size_t length(llama_seq_id seq) const { return llama_memory_seq_pos_max(memory, seq) + 1; }

    Bytes state(llama_seq_id seq) const {
        Bytes bytes(llama_state_seq_get_size(ctx, seq));
        CHECK(llama_state_seq_get_data(ctx, bytes.data(), bytes.size(), seq) == bytes.size());
        return bytes;
    }

    // Decodes `tokens` up to `end`, from where the sequence ends.
    void feed(llama_seq_id seq, const Prompt &tokens, size_t end = SIZE_MAX) {
        end = std::min(end, tokens.size());
        for (size_t at; (at = length(seq)) < end;) {
            const size_t count = std::min<size_t>(end - at, llama_n_batch(ctx));
            CHECK(decode(kvloft::llama::detail::Run(seq, {&tokens[at], count}, at, true).batch()) == 0);
        }
    }

    // The bits of every logit over some greedy steps, whose tokens are added to `tokens`.
    Bytes generate(llama_seq_id seq, Prompt &tokens, size_t steps) {
        const size_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
        Bytes bits;
        while (steps--) {
            const float *logits = llama_get_logits_ith(ctx, -1);
            CHECK(logits && std::isfinite(logits[0]));
            bits.insert(bits.end(), reinterpret_cast<const uint8_t *>(logits),
                        reinterpret_cast<const uint8_t *>(logits + n_vocab));
            tokens.push_back(std::max_element(logits, logits + n_vocab) - logits);
            feed(seq, tokens);
        }
        return bits;
    }

    Bytes answer(Prompt prompt, llama_seq_id seq = 0) {
        feed(seq, prompt);
        return generate(seq, prompt, 4);
    }

    llama_model *model;
    llama_context *ctx = nullptr;
    llama_memory_t memory;

private:
    virtual int32_t decode(const llama_batch &batch) { return llama_decode(ctx, batch); }
};

class Engine : public Plain {
public:
    explicit Engine(const Setup &setup = Setup())
        : Plain(setup),
          store(kvloft::Store::connect(setup.url)),
          cache(store, ctx, setup.origin(), setup.options) {}

    size_t restore(const Prompt &prompt, llama_seq_id seq = 0) {
        return cache.restore(seq, prompt, Adapters::none());
    }

    // A whole request. Gives how many of its tokens llama.cpp did not decode.
    size_t serve(const Prompt &prompt, const Adapters &adapters = Adapters::none(), const Scope &scope = {}) {
        const size_t restored = cache.restore(0, prompt, adapters, scope);
        const size_t before = tokens_decoded;
        CHECK(length(0) == restored && cache.prefill(0) == 0);
        CHECK(tokens_decoded - before == prompt.size() - restored);
        return restored;
    }

    kvloft::Store store;
    PromptCache cache;

private:
    int32_t decode(const llama_batch &batch) override { return cache.decode(batch); }
};

#endif  // KVLOFT_TESTS_ENGINE_HPP
