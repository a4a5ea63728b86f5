// The models whose state has a tail, and how far two runs of one differ.
#ifndef KVLOFT_TESTS_MODELS_HPP
#define KVLOFT_TESTS_MODELS_HPP

#include "engine.hpp"

constexpr size_t window = 128;
// Three sequences' windows and a ubatch, padded: with swa_full off, older tokens are overwritten.
constexpr size_t ring = 512;

// The engine has sequences 0 and 1.
inline Setup setup_of(const std::string &model, bool is_unified) {
    Setup setup(is_unified);
    setup.path = tiny(model == "full-window" ? "window" : model);
    setup.context.swa_full = model == "full-window";
    setup.context.n_seq_max = is_unified ? 3 : 2;
    setup.context.n_ctx = 4096;
    setup.context.n_batch = 2048;
    setup.options.fingerprint = false;
    return setup;
}

// A failed check follows the name of its case.
inline void each_model(std::initializer_list<std::string> models, std::initializer_list<bool> unified,
                       const std::function<void(const std::string &, Setup)> &check) {
    static std::string current;
    atexit([] { fputs(std::exchange(current, "").c_str(), stderr); });
    for (const std::string &model : models) {
        for (const bool is_unified : unified) {
            current = "with " + model + (is_unified ? ", unified\n" : "\n");
            check(model, setup_of(model, is_unified));
        }
    }
    current.clear();
}

inline void each_model(const std::function<void(const std::string &, Setup)> &check) {
    each_model({"window", "full-window", "recurrent", "hybrid", "hybrid-window"}, {true, false}, check);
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
constexpr float drift = 0.02;

// A whole checkpoint comes back with llama.cpp's ring turned, so that attention sums in another order.
inline bool is_exact(const Setup &setup) {
    if (setup.context.swa_full) return true;
    return setup.path == tiny("window") ? setup.context.kv_unified : setup.path != tiny("hybrid-window");
}

inline bool agrees(const Setup &setup, const Logits &warm, const Logits &expected) {
    const float gap = distance(warm, expected);
    if (is_exact(setup) ? warm == expected : gap < drift) return true;
    return fprintf(stderr, "logits differ by %g\n", gap), false;
}

// Serves a prompt, checks it against llama.cpp on its own, and gives how many tokens were reused.
inline size_t serve_right(Engine &engine, const Setup &setup, const Prompt &prompt, size_t steps = 2) {
    const size_t reused = engine.serve(prompt);
    CHECK(agrees(setup, follow(engine, prompt, steps), cold(setup, prompt, steps)));
    return reused;
}

#endif  // KVLOFT_TESTS_MODELS_HPP
