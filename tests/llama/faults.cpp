// Bad input names its cause, and a fault in the store costs only a shorter match.
#include "stored.hpp"

static const Prompt prompt = prompt_of(4 * block + 10);

// The linker sends the adapter's imports through here, so that a test can act in the middle of one.
static std::function<void()> after_import = [] {};
extern "C" decltype(llama_state_seq_set_data_ext) __real_llama_state_seq_set_data_ext;
extern "C" size_t __wrap_llama_state_seq_set_data_ext(llama_context *ctx, const uint8_t *from, size_t size,
                                                      llama_seq_id seq, llama_state_seq_flags flags) {
    const size_t taken = __real_llama_state_seq_set_data_ext(ctx, from, size, seq, flags);
    after_import();
    return taken;
}

// The store holds a checkpoint, or blocks, for each of two lengths. `spoil` gets the longer one's last
// object, so the resume must fall back to the shorter, and then repair the store.
static kvloft::llama::Counters resume_after(bool is_unified,
                                            const std::function<void(const kvloft::Cache &, Bytes)> &spoil) {
    Setup setup(is_unified);
    setup.options.fingerprint = false;
    Engine engine(setup);
    engine.store.purge_prefix("kv1/");
    engine.serve(prompt_of(3 * block + 1));
    engine.serve(prompt);
    const Bytes cold = engine.answer(prompt);
    const auto cache = cache_of(engine.store, setup);
    spoil(cache, stored_part(cache, prompt, is_unified ? 3 : 0));
    CHECK(engine.serve(prompt) == 3 * block && engine.answer(prompt) == cold);
    CHECK(engine.serve(prompt) == 4 * block && engine.answer(prompt) == cold);
    CHECK(engine.store.stats().pinned_bytes == 0);
    return engine.cache.counters();
}

TEST(damaged_state_gives_a_shorter_match) {
    for (bool is_unified : {true, false}) {
        const auto counters = resume_after(is_unified, [](auto &, Bytes last) { damage(last); });
        CHECK(counters.faults == 1 && counters.last_fault.find("damaged") != std::string::npos);
    }
}

TEST(state_whose_pin_is_lost_during_its_import_is_not_used) {
    for (bool is_unified : {true, false}) {
        Engine engine{Setup(is_unified)};
        engine.serve(prompt);
        const Bytes cold = engine.answer(prompt);
        after_import = [imports_left = is_unified ? 3 : 1]() mutable {
            if (--imports_left != 0) return;
            const auto table = scratch("store/kvloft.table");
            std::fstream(table, std::ios::in | std::ios::out)
                << std::string(std::filesystem::file_size(table), '\0');
        };
        CHECK(engine.serve(prompt) == (is_unified ? 2 * block : 0) && engine.answer(prompt) == cold);
        CHECK(engine.cache.counters().faults > 0);
    }
}

TEST(state_that_llama_cpp_refuses_is_rejected) {
    const std::function<void(const kvloft::Cache &, Bytes &)> changes[] = {
        [](auto &, Bytes &last) { last[0] ^= 1; },
        [](auto &, Bytes &last) { last.resize(last.size() - 1); },
        [](auto &cache, Bytes &last) { last = stored_part(cache, prompt_of(3 * block + 1), 0); },
    };
    for (bool is_unified : {true, false}) {
        for (const auto &change : changes) {
            const auto counters = resume_after(is_unified, [&](const kvloft::Cache &cache, Bytes last) {
                change(cache, last);
                const auto keys = cache.sequence(prompt);
                CHECK(cache.evict(keys.key(3)).outcome == KVLOFT_EVICT_DONE);
                CHECK(cache.publish(keys, 3, last.data(), last.size()) == KVLOFT_PUBLISH_STORED);
            });
            CHECK(counters.objects_rejected == 1);
        }
    }
}

TEST(a_full_context_rejects_nothing) {
    Engine().serve(prompt);
    Engine engine;
    engine.feed(1, prompt_of(1024 - 2 * block - 5, 2));
    const Bytes other = engine.state(1);
    CHECK(engine.restore(prompt) == 2 * block && engine.state(1) == other);
    engine.cache.trim(1, 0);
    CHECK(engine.restore(prompt) == 4 * block && engine.cache.counters().objects_rejected == 0);

    Setup large(false), small(false);
    small.context.n_ctx = 4 * 256;
    Engine(large).serve(prompt_of(400));
    CHECK(Engine(small).restore(prompt_of(400)) == 0 && Engine(large).restore(prompt_of(400)) == 6 * block);
}

TEST(a_small_store_keeps_the_head_of_a_prompt) {
    Setup setup;
    setup.url = scratch("small?size=1MiB");
    setup.context.n_ctx = 2048;
    const Prompt longer = prompt_of(20 * block + 1);
    Engine engine(setup);
    CHECK(engine.serve(longer) == 0);
    CHECK(engine.cache.counters().last_fault.find("no room") != std::string::npos);
    const Bytes cold = engine.answer(longer);
    const size_t restored = engine.serve(longer);
    CHECK(restored >= 8 * block && restored < 20 * block && engine.answer(longer) == cold);
}

TEST(a_store_that_fails_does_not_fail_the_request) {
    Engine engine;
    // A forked child's handles are stale, so that every call to the store fails.
    engine.restore(prompt_of(block + 1, 2), 1);
    const pid_t child = fork();
    if (child == 0) {
        CHECK(engine.cache.prefill(1) == 0 && engine.cache.counters().faults == 1);
        CHECK(engine.cache.counters().last_fault.find("fork") != std::string::npos);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

TEST(a_bad_context_names_its_cause) {
    const Setup setup;
    const auto store = kvloft::Store::connect(setup.url);
    THROWS(PromptCache(store, nullptr, setup.origin()), INVALID, "NULL");

    Setup lone, separate(false);
    lone.context.n_seq_max = 1;
    THROWS(Engine{lone}, INVALID, "add 1 to n_seq_max");
    THROWS(PromptCache(store, Plain(lone).ctx, setup.origin()), INVALID, "another n_seq_max");
    separate.context.n_seq_max = setup.context.n_seq_max;
    THROWS(PromptCache(store, Plain(separate).ctx, setup.origin()), INVALID, "another kv_unified");

    Plain plain(setup);
    THROWS(PromptCache(store, plain.ctx, {scratch("gone"), setup.model, setup.context}), IO, "gone");
    plain.feed(3, prompt, 5);
    THROWS(PromptCache(store, plain.ctx, setup.origin()), INVALID, "holds state");
    CHECK(plain.length(3) == 5);
}

TEST(a_bad_request_names_its_cause_and_changes_nothing) {
    Engine engine, other;
    const auto none = Adapters::none();
    const auto foreign = Lora::load(other.store, other.model, tiny("lora"));
    const std::vector<float> ragged(100, 1);
    engine.serve(prompt);
    const Bytes state = engine.state(0);

    THROWS(engine.restore({}), INVALID, "empty");
    THROWS(engine.restore(prompt, -1), INVALID, "must be 0 to 3");
    THROWS(engine.restore(prompt, 4), INVALID, "takes the last");
    THROWS(engine.feed(4, prompt), INVALID, "takes the last");
    THROWS(engine.cache.prefill(1), INVALID, "restore first");
    THROWS(engine.cache.prefill(0), INVALID, "already");
    THROWS(engine.serve(prompt, Adapters(none).lora(foreign)), INVALID, "another model");
    THROWS(engine.serve(prompt, Adapters(none).control_vector(ragged, 1, 2)), INVALID, "n_embd values");
    THROWS(Adapters(none).lora(foreign, NAN), INVALID, "finite");
    THROWS(Adapters(none).lora(foreign).lora(foreign), INVALID, "twice");
    THROWS(Lora::load(engine.store, engine.model, tiny("dense")), INVALID, "cannot load");
    llama_token unknown = 512;
    CHECK(engine.cache.decode(llama_batch_get_one(&unknown, 1)) == -1);
    CHECK(engine.cache.decode(llama_batch_get_one(&unknown, 0)) == -1);

    llama_memory_seq_cp(engine.memory, 0, 4, 0, 10);
    THROWS(engine.restore(prompt), INVALID, "holds state");
    CHECK(engine.state(0) == state && engine.length(4) == 10 && !engine.cache.why_unpublished(0));
}
