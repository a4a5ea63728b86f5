// The models whose state has a tail, and how far two runs of one differ.
#ifndef KVLOFT_TESTS_MODELS_HPP
#define KVLOFT_TESTS_MODELS_HPP

#include "engine.hpp"

inline std::string current_case;
#undef CHECK
#define CHECK(condition) check_at((condition), (current_case + #condition).c_str(), __FILE__, __LINE__)

constexpr size_t window = 128;
// Three sequences' windows and a ubatch, padded: with swa_full off, older tokens are overwritten.
constexpr size_t ring = 512;

// The engine has sequences 0 and 1. In f32, rounding is too small to hide one wrong token.
// "full-" before a model's name turns swa_full on.
inline Setup setup_of(const std::string &model, bool is_unified) {
    Setup setup(is_unified);
    setup.context.swa_full = model.rfind("full-", 0) == 0;
    setup.path = tiny(model.substr(setup.context.swa_full ? 5 : 0));
    setup.context.n_seq_max = is_unified ? 3 : 2;
    setup.context.n_ctx = 4096;
    setup.context.n_batch = 2048;
    setup.context.type_k = setup.context.type_v = GGML_TYPE_F32;
    setup.context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    setup.options.fingerprint = false;
    return setup;
}

inline void each_model(std::initializer_list<std::string> models, std::initializer_list<bool> unified,
                       const std::function<void(const std::string &, Setup)> &check) {
    for (const std::string &model : models) {
        for (const bool is_unified : unified) {
            current_case = model + (is_unified ? ", unified: " : ": ");
            check(model, setup_of(model, is_unified));
        }
    }
    current_case.clear();
}

inline void each_model(const std::function<void(const std::string &, Setup)> &check) {
    each_model({"window", "full-window", "recurrent", "hybrid", "full-hybrid-window"}, {true, false}, check);
}

// The first `shared` tokens of `trunk`, and then others.
inline Prompt branch_of(const Prompt &trunk, size_t shared, size_t n_tokens, uint64_t seed = 7) {
    Prompt prompt = prompt_of(n_tokens, seed);
    std::copy_n(trunk.begin(), shared, prompt.begin());
    return prompt;
}

using Logits = std::vector<float>;

// After the prompt, and after each of some fixed tokens that follow it.
inline Logits follow(Plain &engine, Prompt tokens, size_t steps = 2, llama_seq_id seq = 0) {
    Logits all;
    for (uint64_t seed = 3; steps--; tokens.push_back(next_random(&seed) % 512)) {
        engine.feed(seq, tokens);
        const float *logits = llama_get_logits_ith(engine.ctx, -1);
        CHECK(logits && std::isfinite(logits[0]));
        all.insert(all.end(), logits, logits + 512);
    }
    return all;
}

inline Logits cold(const Setup &setup, const Prompt &tokens, size_t steps = 2) {
    Plain plain(setup);
    return follow(plain, tokens, steps);
}

inline float distance(const Logits &a, const Logits &b) {
    CHECK(a.size() == b.size());
    float most = 0;
    for (size_t at = 0; at < a.size(); at++) most = std::max(most, std::abs(a[at] - b[at]));
    return most;
}

// With no cache, the logits of these models move by less than this when batches are cut differently, and
// wrong state moves them by far more. Tests check both.
constexpr float drift = 1e-3;

// Where logits are to be equal, the usual f16 and flash attention show any change of order best.
inline Setup sensitive(Setup setup) {
    setup.context.type_k = setup.context.type_v = GGML_TYPE_F16;
    setup.context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    return setup;
}

// Serves a prompt, checks it bit for bit against llama.cpp on its own, and gives how many tokens were reused.
inline size_t serve_right(Engine &engine, const Setup &setup, const Prompt &prompt, size_t steps = 2) {
    const size_t reused = engine.serve(prompt);
    CHECK(follow(engine, prompt, steps) == cold(setup, prompt, steps));
    return reused;
}

#endif  // KVLOFT_TESTS_MODELS_HPP
