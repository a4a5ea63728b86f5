// Whatever an engine does to a sequence, wrong state is not published.
#include "engine.hpp"

using kvloft::llama::detail::Run;

static const Prompt prompt = prompt_of(4 * block + 10);

// Decodes part of the prompt, lets `meddle` at it, and decodes the rest.
static void check_stops(bool is_unified, const char *why, const std::function<void(Engine &)> &meddle) {
    Engine engine{Setup(is_unified)};
    engine.store.purge_prefix("kv1/");
    engine.restore(prompt);
    engine.feed(0, prompt, 2 * block + 20);
    meddle(engine);
    engine.feed(0, prompt);
    CHECK(engine.cache.why_unpublished(0) && strstr(engine.cache.why_unpublished(0), why));
    CHECK(engine.serve(prompt) == (is_unified ? 2 * block : 0) && !engine.cache.why_unpublished(0));
}

static void check_stops(const char *why, const std::function<void(Engine &)> &meddle) {
    for (bool is_unified : {true, false}) check_stops(is_unified, why, meddle);
}

TEST(a_shifted_sequence_is_not_published) {
    check_stops("shifted", [](Engine &engine) {
        llama_memory_seq_rm(engine.memory, 0, 10, 40);
        llama_memory_seq_add(engine.memory, 0, 40, -1, -30);
    });
    check_stops("shifted", [](Engine &engine) { llama_memory_seq_add(engine.memory, 0, -1, -1, 5); });
    check_stops("shifted", [](Engine &engine) { llama_memory_seq_div(engine.memory, 0, -1, -1, 2); });
}

TEST(a_sequence_that_another_shifted_through_shared_cells_is_not_published) {
    check_stops(true, "middle", [](Engine &engine) {
        llama_memory_seq_cp(engine.memory, 0, 1, 0, 100);
        llama_memory_seq_rm(engine.memory, 1, 10, 40);
        llama_memory_seq_add(engine.memory, 1, 40, -1, -30);
    });
}

TEST(a_cut_sequence_is_not_published) {
    check_stops("middle", [](Engine &engine) { llama_memory_seq_rm(engine.memory, 0, 10, 11); });
    check_stops("cut", [](Engine &engine) { llama_memory_seq_rm(engine.memory, 0, 0, 1); });
}

TEST(a_sequence_decoded_without_the_cache_is_not_published) {
    check_stops("without the cache", [](Engine &engine) {
        llama_token token = 3;
        CHECK(llama_decode(engine.ctx, llama_batch_get_one(&token, 1)) == 0);
    });
}

TEST(a_sequence_replaced_by_one_of_its_length_is_not_published) {
    check_stops(true, "replaced", [](Engine &engine) {
        engine.feed(1, prompt_of(engine.length(0), 2));
        llama_memory_seq_rm(engine.memory, 0, -1, -1);
        llama_memory_seq_cp(engine.memory, 1, 0, -1, -1);
    });
}

TEST(a_request_that_skips_restore_is_not_published) {
    check_stops("no restore", [](Engine &engine) { llama_memory_clear(engine.memory, false); });
    check_stops("no restore", [](Engine &engine) { engine.cache.trim(0, 0); });
    check_stops("bypasses", [](Engine &engine) { engine.cache.bypass(0, Adapters::none()); });
    check_stops("not the prompt's", [](Engine &engine) { engine.restore(prompt_of(100, 2)); });
}

TEST(embeddings_are_not_published) {
    check_stops("embeddings", [](Engine &engine) {
        std::vector<float> embedding(llama_model_n_embd(engine.model), 0.1f);
        llama_batch batch = llama_batch_get_one(nullptr, 1);
        batch.embd = embedding.data();
        CHECK(engine.cache.decode(batch) == 0);
    });
}

TEST(a_token_that_attends_to_another_sequence_is_not_published) {
    check_stops(true, "shares a token", [](Engine &engine) {
        const size_t at = engine.length(0);
        engine.feed(1, prompt_of(at, 2));
        llama_seq_id both[] = {1, 0};
        Run run(1, {&prompt[at], 1}, at, true);
        const llama_batch batch = run.batch();
        batch.n_seq_id[0] = 2;
        batch.seq_id[0] = both;
        CHECK(engine.cache.decode(batch) == 0);
    });
}

TEST(non_causal_state_is_neither_published_nor_restored) {
    check_stops("causal", [](Engine &engine) {
        engine.cache.set_causal_attn(false);
        CHECK(engine.restore(prompt, 1) == 0);
        THROWS(engine.cache.prefill(1), INVALID, "causal");
        engine.feed(0, prompt, engine.length(0) + 10);
        engine.cache.set_causal_attn(true);
    });
}

TEST(settings_made_without_the_cache_do_not_reach_the_store) {
    Engine engine;
    llama_adapter_lora *lora = llama_adapter_lora_init(engine.model, tiny("lora").c_str());
    float scale = 1;
    const std::vector<float> control(3 * 128, 0.5);
    CHECK(llama_set_adapter_cvec(engine.ctx, control.data(), control.size(), 128, 1, 3) == 0);
    engine.restore(prompt);
    CHECK(lora && llama_set_adapters_lora(engine.ctx, &lora, 1, &scale) == 0);
    llama_set_causal_attn(engine.ctx, false);
    CHECK(engine.cache.prefill(0) == 0);
    Engine next;
    CHECK(next.serve(prompt) == 4 * block && next.answer(prompt) == Plain(Setup()).answer(prompt));
}

TEST(requests_that_take_turns_keep_their_own_adapters) {
    Engine engine{Setup(false)};
    const auto tuned = Adapters::none().lora(Lora::load(engine.store, engine.model, tiny("lora")));
    engine.cache.restore(0, prompt, tuned);
    engine.restore(prompt, 1);
    for (size_t end = block; end <= 4 * block; end += block)
        for (llama_seq_id seq : {0, 1}) engine.feed(seq, prompt, end);

    Run run(0, {&prompt[4 * block], 2}, 4 * block, true);
    const llama_batch mixed = run.batch();
    llama_seq_id second = 1;
    mixed.seq_id[1] = &second;
    mixed.pos[1] = mixed.pos[0];
    THROWS(engine.cache.decode(mixed), INVALID, "different adapters");
    THROWS(engine.feed(2, prompt), INVALID, "restore or bypass");
    CHECK(engine.length(0) == 4 * block && engine.length(2) == 0);

    Plain plain{Setup(false)};
    CHECK(engine.serve(prompt) == 4 * block && engine.answer(prompt) == plain.answer(prompt));
    llama_adapter_lora *lora = llama_adapter_lora_init(plain.model, tiny("lora").c_str());
    float scale = 1;
    llama_set_adapters_lora(plain.ctx, &lora, 1, &scale);
    CHECK(engine.serve(prompt, tuned) == 4 * block && engine.answer(prompt) == plain.answer(prompt, 1));
}

TEST(a_trimmed_sequence_is_published_under_its_new_tokens) {
    Engine engine, reader;
    engine.serve(prompt);
    engine.cache.trim(0, block + 7);
    Prompt branch = prompt_of(3 * block + 1, 2);
    std::copy_n(prompt.begin(), block + 7, branch.begin());
    engine.feed(0, branch, 3 * block);
    CHECK(reader.restore(branch) == 3 * block && reader.state(0) == engine.state(0));
    CHECK(reader.serve(prompt) == 4 * block && reader.answer(prompt) == Plain(Setup()).answer(prompt));
}

TEST(a_prefill_goes_on_after_a_full_context) {
    Engine engine;
    engine.feed(1, prompt_of(1024 - 4 * block - 5, 2));
    engine.restore(prompt);
    CHECK(engine.cache.prefill(0) == 1 && engine.length(0) == 4 * block);
    engine.cache.trim(1, 0);
    CHECK(engine.cache.prefill(0) == 0 && engine.length(0) == prompt.size());
    CHECK(!engine.cache.why_unpublished(0));
}

TEST(a_prefill_goes_on_after_an_abort) {
    Engine engine, reader;
    const auto after_two_ubatches = [](void *self) {
        return static_cast<Engine *>(self)->length(0) > 2 * block;
    };
    engine.restore(prompt);
    llama_set_abort_callback(engine.ctx, after_two_ubatches, &engine);
    CHECK(engine.cache.prefill(0) == 2 && engine.length(0) == 2 * block);
    llama_set_abort_callback(engine.ctx, nullptr, nullptr);
    CHECK(engine.cache.prefill(0) == 0);
    CHECK(reader.serve(prompt) == 4 * block && reader.answer(prompt) == Plain(Setup()).answer(prompt));
}
