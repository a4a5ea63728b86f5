// State never crosses models, parameters, builds, adapters or tenants.
#include "engine.hpp"

#include <fstream>

namespace fs = std::filesystem;
using Change = std::function<void(Setup &)>;

static const Prompt prompt = prompt_of(block + 1);

// The fingerprint would hide a field that is missing from the identity.
static Setup without_fingerprint() {
    Setup setup;
    setup.options.fingerprint = false;
    return setup;
}

static std::vector<llama_model_kv_override> float_override(const char *key, double value) {
    std::vector<llama_model_kv_override> overrides(2);
    strcpy(overrides[0].key, key);
    overrides[0].tag = LLAMA_KV_OVERRIDE_TYPE_FLOAT;
    overrides[0].val_f64 = value;
    return overrides;
}

TEST(other_weights_or_parameters_miss) {
    const auto low = float_override("llama.rope.freq_base", 5e3);
    const auto high = float_override("llama.rope.freq_base", 5e4);
    const Change changes[] = {
        [](Setup &) {},
        [](Setup &s) { s.path = tiny("dense-other"); },
        [&](Setup &s) { s.model.kv_overrides = low.data(); },
        [&](Setup &s) { s.model.kv_overrides = high.data(); },
        [](Setup &s) { s.context.type_k = GGML_TYPE_BF16; },
        [](Setup &s) { s.context.type_v = GGML_TYPE_Q8_0; },
        [](Setup &s) { s.context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED; },
        [](Setup &s) { s.context.swa_full = !s.context.swa_full; },
        [](Setup &s) { s.context.rope_freq_base = 20000; },
        [](Setup &s) { s.context.rope_freq_scale = 0.5; },
        [](Setup &s) { s.context.rope_scaling_type = LLAMA_ROPE_SCALING_TYPE_YARN; },
        [](Setup &s) { s.context.yarn_ext_factor = 0.5; },
        [](Setup &s) { s.context.yarn_attn_factor = 0.5; },
        [](Setup &s) { s.context.yarn_beta_fast = 16; },
        [](Setup &s) { s.context.yarn_beta_slow = 2; },
        [](Setup &s) { s.context.yarn_orig_ctx = 512; },
        [](Setup &s) { s.context.kv_unified = false; },
        [](Setup &s) { s.context.kv_unified = false, s.context.n_seq_max = 2; },
    };
    std::set<kvloft::IdentityDigest> identities;
    for (const Change &change : changes) {
        Setup setup = without_fingerprint();
        change(setup);
        Engine engine(setup);
        CHECK(identities.insert(engine.cache.identity()).second);
        CHECK(engine.serve(prompt) == 0 && engine.serve(prompt) == block);
    }
}

TEST(what_does_not_change_the_state_still_hits) {
    Engine().serve(prompt);
    fs::copy_file(tiny("dense"), scratch("mó del.gguf"));
    const Change changes[] = {
        [](Setup &s) { s.path = scratch("mó del.gguf"); },
        [](Setup &s) { s.model.use_mmap = false; },
        [](Setup &s) { s.context.n_ctx = 4096; },
        [](Setup &s) { s.context.n_seq_max = 2; },
        [](Setup &s) { s.context.n_ubatch = 16; },
        [](Setup &s) { s.context.n_threads = s.context.n_threads_batch = 2; },
    };
    for (const Change &change : changes) {
        Setup setup;
        change(setup);
        CHECK(Engine(setup).serve(prompt) == block);
    }
}

TEST(long_rope_factors_miss) {
    Setup setup = without_fingerprint();
    setup.path = tiny("long-rope");
    const auto serve = [&](uint32_t n_ctx) {
        setup.context.n_ctx = n_ctx;
        return Engine(setup).serve(prompt);
    };
    CHECK(serve(512) == 0 && serve(1024) == block && serve(2048) == 0 && serve(4096) == block);
}

TEST(every_split_counts) {
    Setup setup = without_fingerprint();
    setup.path = scratch("m-00001-of-00002.gguf");
    const auto second = scratch("m-00002-of-00002.gguf");
    fs::copy_file(tiny("split-00001-of-00002"), setup.path);
    fs::copy_file(tiny("split-00002-of-00002"), second);
    CHECK(Engine(setup).serve(prompt) == 0);
    {
        Plain plain(setup);
        const auto store = kvloft::Store::connect(setup.url);
        THROWS(PromptCache(store, plain.ctx, {second, setup.model, setup.context}), INVALID, "is in 2 file");
        const kvloft::llama::Origin both({setup.path, second}, setup.model, setup.context);
        PromptCache listed(store, plain.ctx, both, setup.options);
        CHECK(listed.restore(0, prompt, Adapters::none()) == block);
    }
    fs::copy_file(tiny("split-other-00002-of-00002"), second, fs::copy_options::overwrite_existing);
    CHECK(Engine(setup).serve(prompt) == 0);
}

TEST(another_build_of_any_library_misses) {
    const Setup setup = without_fingerprint();
    if (is_second_process()) return CHECK(Engine(setup).serve(prompt) == std::stoul(getenv("EXPECTED")));
    Engine(setup).serve(prompt);
    for (const std::string name : {"libllama.so.0", "libggml-base.so.0", "libggml-cpu.so.0"}) {
        const std::string libraries = getenv("LLAMA_LIBRARIES"), copy = scratch(name);
        fs::create_directory(copy);
        // Each library looks for the others beside itself.
        for (const auto &entry : fs::directory_iterator(libraries))
            if (entry.path().filename() != name) fs::create_symlink(entry, copy / entry.path().filename());
        fs::copy_file(libraries + "/" + name, copy + "/" + name);
        CHECK(passes_in_second_process({"LD_LIBRARY_PATH=" + copy, "EXPECTED=" + std::to_string(block)}));
        std::ofstream(copy + "/" + name, std::ios::app) << "another build";
        CHECK(passes_in_second_process({"LD_LIBRARY_PATH=" + copy, "EXPECTED=0"}));
    }
}

TEST(unrotated_keys_miss) {
    Setup setup = without_fingerprint();
    setup.context.type_k = GGML_TYPE_Q8_0;
    CHECK(Engine(setup).serve(prompt) == 0);
    CHECK(is_second_process() || passes_in_second_process({"LLAMA_ATTN_ROT_DISABLE=1"}));
}

TEST(a_wrong_origin_cannot_mislabel_state) {
    const Setup claimed;
    Setup other_weights, other_rope;
    other_weights.path = tiny("dense-other");
    other_rope.context.rope_freq_base = 20000;
    for (const Setup &real : {other_weights, other_rope}) {
        Plain plain(real);
        PromptCache cache(kvloft::Store::connect(real.url), plain.ctx, claimed.origin(), claimed.options);
        CHECK(cache.restore(0, prompt, Adapters::none()) == 0 && cache.prefill(0) == 0);
        CHECK(cache.counters().objects_published == 1);
    }
    CHECK(Engine(claimed).serve(prompt) == 0);
}

TEST(other_adapters_or_salts_miss) {
    Engine engine;
    const auto lora = Lora::load(engine.store, engine.model, tiny("lora"));
    const auto other = Lora::load(engine.store, engine.model, tiny("lora-other"));
    const std::vector<float> up(3 * 128, 0.5), down(3 * 128, -0.5), one_layer(128, -0.5);
    const Adapters sets[] = {
        Adapters::none().lora(lora),
        Adapters::none().lora(lora, 0.5),
        Adapters::none().lora(other),
        Adapters::none().lora(lora).lora(other),
        Adapters::none().control_vector(up, 1, 3),
        Adapters::none().control_vector(up, 1, 1),
        Adapters::none().control_vector(down, 1, 3),
        Adapters::none().control_vector(one_layer, 1, 3),
        Adapters::none(),
    };
    std::vector<Bytes> answers;
    for (const Adapters &adapters : sets) {
        CHECK(engine.serve(prompt, adapters) == 0);
        answers.push_back(engine.answer(prompt));
    }
    CHECK(std::set<Bytes>(answers.begin(), answers.end()).size() == COUNT(sets));
    CHECK(answers.back() == Plain(Setup()).answer(prompt));
    for (size_t index = COUNT(sets); index--;)
        CHECK(engine.serve(prompt, sets[index]) == block && engine.answer(prompt) == answers[index]);

    for (size_t expected : {size_t{0}, block})
        for (const char *salt : {"alice", "bob"})
            CHECK(engine.serve(prompt, Adapters::none(), Scope().salt(salt)) == expected);
    CHECK(engine.store.purge_identity(engine.cache.identity()) == COUNT(sets) + 2);
}

TEST(a_lora_is_known_by_its_contents) {
    const auto serve = [](const char *name) {
        fs::copy_file(tiny(name), scratch("adapter.gguf"), fs::copy_options::overwrite_existing);
        Engine engine;
        const auto lora = Lora::load(engine.store, engine.model, scratch("adapter.gguf"));
        return engine.serve(prompt, Adapters::none().lora(lora));
    };
    CHECK(serve("lora") == 0 && serve("lora-other") == 0 && serve("lora") == block);
}

TEST(models_that_cannot_be_resumed_are_refused) {
    const std::pair<const char *, const char *> refusals[] = {{"diffusion", "diffusion"},
                                                              {"non-causal", "non-causal"}};
    for (bool is_unified : {true, false}) {
        for (const auto &refusal : refusals) {
            Setup setup(is_unified);
            setup.path = tiny(refusal.first);
            THROWS(Engine{setup}, UNSUPPORTED, refusal.second);
        }
    }
    Setup by_parameter, by_override;
    by_parameter.context.attention_type = LLAMA_ATTENTION_TYPE_NON_CAUSAL;
    THROWS(Engine{by_parameter}, UNSUPPORTED, "non-causal");
    llama_model_kv_override overrides[2] = {};
    strcpy(overrides[0].key, "llama.attention.causal");
    overrides[0].tag = LLAMA_KV_OVERRIDE_TYPE_BOOL;
    by_override.model.kv_overrides = overrides;
    THROWS(Engine{by_override}, UNSUPPORTED, "non-causal");
}
