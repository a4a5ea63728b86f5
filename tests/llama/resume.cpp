// A restored prompt goes on exactly as one that was computed.
#include "engine.hpp"

// The first process fills the store. The second compares its resume with llama.cpp on its own.
static void check_fresh_process(const std::vector<Setup> &setups, size_t n_tokens) {
    const Prompt prompt = prompt_of(n_tokens);
    for (const Setup &setup : setups) {
        Engine engine(setup);
        CHECK(engine.serve(prompt) == (is_second_process() ? (n_tokens - 1) / block * block : 0));
        if (is_second_process()) CHECK(engine.answer(prompt) == Plain(setup).answer(prompt));
        CHECK(engine.cache.counters().faults == 0);
    }
    CHECK(is_second_process() || passes_in_second_process());
}

TEST(warm_logits_equal_cold_in_a_fresh_process) {
    std::vector<Setup> setups;
    for (bool is_unified : {true, false}) {
        Setup setup(is_unified), quantised = setup, no_flash = setup;
        quantised.context.type_k = quantised.context.type_v = GGML_TYPE_Q8_0;
        no_flash.context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        setups.insert(setups.end(), {setup, quantised, no_flash});
    }
    setups.emplace_back(false).context.n_seq_max = 1;
    check_fresh_process(setups, 5 * block + 20);
}

TEST(warm_logits_equal_cold_in_a_fresh_process_on_smollm) {
    std::vector<Setup> setups = {Setup(true), Setup(false)};
    for (Setup &setup : setups) setup.path = getenv("SMOLLM");
    check_fresh_process(setups, 3 * block);
}

TEST(a_match_stops_short_of_the_last_token) {
    for (bool is_unified : {true, false}) {
        for (size_t n_tokens : {size_t{1}, block, block + 1, 2 * block, 2 * block + 1}) {
            Engine engine{Setup(is_unified)};
            const Prompt prompt = prompt_of(n_tokens, n_tokens);
            CHECK(engine.serve(prompt) == 0);
            const Bytes cold = engine.answer(prompt);
            CHECK(engine.serve(prompt) == (n_tokens - 1) / block * block && engine.answer(prompt) == cold);
        }
    }
}

TEST(a_prompt_that_branches_reuses_the_shared_blocks) {
    Prompt prompt = prompt_of(300);
    Engine().serve(prompt);
    prompt[3 * block + 5] ^= 1;
    Engine engine;
    CHECK(engine.serve(prompt) == 3 * block && engine.cache.counters().objects_published == 1);
    CHECK(engine.answer(prompt) == Plain(Setup()).answer(prompt));
    CHECK(engine.serve(prompt) == 4 * block && engine.cache.counters().tokens_restored == 7 * block);
}

TEST(the_next_turn_reuses_generated_tokens) {
    Engine engine;
    Prompt chat = prompt_of(100);
    engine.serve(chat);
    engine.generate(0, chat, 2 * block - 100);
    const Bytes state = engine.state(0);
    chat.push_back(7);
    Engine next;
    CHECK(next.restore(chat) == 2 * block && next.state(0) == state);
}

TEST(without_kv_unified_a_prompt_is_one_checkpoint) {
    Engine engine{Setup(false)};
    const Prompt first = prompt_of(200), longer = prompt_of(400);
    CHECK(engine.serve(first) == 0 && engine.cache.counters().objects_published == 1);
    CHECK(engine.serve(longer) == 3 * block && engine.cache.counters().objects_published == 2);
    CHECK(engine.serve(longer) == 6 * block && engine.serve(prompt_of(300)) == 3 * block);
    CHECK(engine.serve(prompt_of(150)) == 0);
}

TEST(a_checkpoint_is_taken_from_a_batch_that_runs_past_it) {
    Engine engine{Setup(false)};
    Prompt prompt = prompt_of(2 * block + 30);
    engine.restore(prompt, 2);
    engine.feed(2, prompt);
    prompt[2 * block] ^= 1;
    CHECK(engine.serve(prompt) == 2 * block && engine.answer(prompt) == Plain(Setup(false)).answer(prompt));
}

TEST(a_restore_leaves_other_live_sequences_intact) {
    for (bool is_unified : {true, false}) {
        const Prompt prompt = prompt_of(3 * block + 1, 9);
        Engine source{Setup(is_unified)}, engine{Setup(is_unified)};
        source.restore(prompt, 2);
        source.feed(2, prompt, 3 * block);

        std::vector<Bytes> before;
        for (llama_seq_id seq = 0; seq < 4; seq++) {
            engine.restore(prompt_of(70 + 20 * seq, seq), seq);
            CHECK(engine.cache.prefill(seq) == 0);
            before.push_back(engine.state(seq));
        }
        CHECK(engine.restore(prompt, 2) == 3 * block && engine.state(2) == source.state(2));
        CHECK(engine.cache.prefill(2) == 0);
        for (llama_seq_id seq : {0, 1, 3}) {
            CHECK(engine.state(seq) == before[seq]);
            engine.feed(seq, prompt_of(3 * block, seq));
            CHECK(!engine.cache.why_unpublished(seq));
        }
    }
}

TEST(a_pending_copy_between_streams_does_not_overwrite_a_restore) {
    Engine engine{Setup(false)};
    const Prompt prompt = prompt_of(150), other = prompt_of(150, 2);
    engine.serve(prompt);
    const Bytes cold = engine.answer(prompt);
    engine.serve(other);
    llama_memory_seq_cp(engine.memory, 0, 1, -1, -1);
    CHECK(engine.restore(prompt, 1) == 2 * block && engine.answer(prompt, 1) == cold);
}

TEST(interleaved_sequences_are_each_published_under_their_own_keys) {
    for (bool is_unified : {true, false}) {
        Engine engine{Setup(is_unified)}, reader{Setup(is_unified)};
        const Prompt prompts[] = {prompt_of(block + 1, 1), prompt_of(block + 1, 2), prompt_of(block + 1, 3)};
        llama_batch batch = llama_batch_init(3 * block, 0, 1);
        for (batch.n_tokens = 0; batch.n_tokens < int{3 * block}; batch.n_tokens++) {
            const int index = batch.n_tokens, seq = index % 3;
            batch.token[index] = prompts[seq][batch.pos[index] = index / 3];
            batch.seq_id[index][0] = seq;
            batch.n_seq_id[index] = batch.logits[index] = 1;
        }
        for (int seq : {0, 1, 2}) engine.restore(prompts[seq], seq);
        CHECK(engine.cache.decode(batch) == 0);
        llama_batch_free(batch);
        for (int seq : {0, 1, 2})
            CHECK(reader.restore(prompts[seq], seq) == block && reader.state(seq) == engine.state(seq));
    }
}

TEST(default_blocks_lie_on_the_ubatch_grid) {
    for (auto [n_ubatch, expected] : {std::pair{64u, 256u}, {100u, 300u}, {512u, 512u}}) {
        Setup setup;
        setup.options.block_tokens = 0;
        setup.context.n_batch = 512;
        setup.context.n_ubatch = n_ubatch;
        CHECK(Engine(setup).cache.block_tokens() == expected);
    }
}
