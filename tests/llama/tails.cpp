// llama.cpp goes on without a word from a window or recurrent state that is missing or of another length.
// The first tests show it doing so, and then the cache getting the same case right.
#include "models.hpp"
#include "stored.hpp"

#include <random>

using kvloft::llama::detail::Run;

static const Prompt prompt = prompt_of(1000), shorter = branch_of(prompt, 256, 270);

static Bytes tail_of(const Plain &plain) {
    Bytes tail(llama_state_seq_get_size_ext(plain.ctx, 0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
    llama_state_seq_get_data_ext(plain.ctx, tail.data(), tail.size(), 0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    return tail;
}

// Goes on from 256 tokens, whatever the sequence holds.
static bool is_silently_wrong(Plain &plain, const Setup &setup) {
    if (llama_decode(plain.ctx, Run(0, {&shorter[256], 1}, 256, true).batch()) != 0) return false;
    return distance(follow(plain, {shorter.begin(), shorter.begin() + 257}, 1),
                    cold(setup, {shorter.begin(), shorter.begin() + 257}, 1)) > 10 * drift;
}

TEST(a_sequence_is_not_cut_back_to_a_window_that_is_gone) {
    each_model({"window"}, {true, false}, [](auto &, Setup setup) {
        Plain plain(setup);
        plain.feed(0, prompt);
        CHECK(llama_memory_seq_rm(plain.memory, 0, 256, -1) && is_silently_wrong(plain, setup));

        Engine engine(setup);
        engine.serve(prompt);
        const size_t earliest = llama_memory_seq_pos_min(engine.memory, 0) + window - 1;
        THROWS(engine.cache.trim(0, 256), UNSUPPORTED, "the window at 256 tokens is gone");
        THROWS(engine.cache.trim(0, earliest - 1), UNSUPPORTED, "window");
        CHECK(engine.length(0) == prompt.size() && !engine.cache.why_unpublished(0));
        engine.cache.trim(0, earliest + 1);
        const Prompt branch = branch_of(prompt, earliest + 1, earliest + 3);
        CHECK(distance(follow(engine, branch), cold(setup, branch)) < drift);
        serve_right(engine, setup, shorter);
        CHECK(serve_right(engine, setup, shorter) == 256);
    });
}

// The ring comes back turned, and a batch of several ubatches loses tokens.
TEST(a_whole_window_is_extended_by_batches_of_any_size) {
    const Setup setup = setup_of("window", false);
    const Prompt longer = prompt_of(384 + 4 * block + 1);
    const Logits expected = cold(setup, longer);
    Plain plain(setup);
    plain.feed(0, longer, 384);
    const Bytes state = plain.state(0);
    CHECK(llama_state_seq_set_data(plain.ctx, state.data(), state.size(), 0) == state.size());
    CHECK(distance(follow(plain, longer), expected) > 10 * drift);

    Engine engine(setup);
    engine.serve(prompt_of(385));
    CHECK(engine.restore(longer) == 384 && follow(engine, longer) == expected);
    CHECK(serve_right(engine, setup, longer) == 384 + 4 * block);
}

TEST(a_batch_that_may_have_lost_its_window_is_not_published) {
    const Setup setup = setup_of("window", true);
    Engine engine(setup);
    engine.restore(prompt);
    engine.feed(0, prompt, 256);
    engine.feed(0, prompt);
    CHECK(strstr(engine.cache.why_unpublished(0), "several ubatches"));
    CHECK(engine.restore(prompt) == 256);
    while (engine.length(0) < prompt.size()) engine.feed(0, prompt, engine.cache.next_stop(0));
    CHECK(!engine.cache.why_unpublished(0) && serve_right(engine, setup, prompt) == 960);
}

TEST(a_whole_checkpoint_is_cut_back_only_while_it_has_the_window) {
    Setup setup = setup_of("window", false);
    setup.options.checkpoint_interval = 256;
    Engine engine(setup);
    engine.restore(prompt);
    engine.feed(0, prompt);
    CHECK(engine.cache.counters().objects_published == 1);
    CHECK(serve_right(engine, setup, shorter) == 0 && serve_right(engine, setup, prompt) == 960);
}

TEST(recurrent_state_is_not_cut_back) {
    each_model({"recurrent", "hybrid", "hybrid-window"}, {true, false}, [](auto &, Setup setup) {
        Engine engine(setup);
        engine.serve(shorter);
        const Bytes state = engine.state(0);
        for (const size_t n_tokens : {1, 256, 269})
            THROWS(engine.cache.trim(0, n_tokens), UNSUPPORTED, "recurrent state");
        engine.cache.trim(0, 270);
        CHECK(engine.state(0) == state && !engine.cache.why_unpublished(0));
        CHECK(serve_right(engine, setup, branch_of(shorter, 260, 265)) == 256);
    });
}

TEST(blocks_cut_after_the_prefill_are_not_resumed_without_their_tail) {
    each_model({"window", "hybrid"}, {true}, [](auto &model, Setup setup) {
        Plain plain(setup);
        plain.feed(1, prompt);
        llama_memory_seq_cp(plain.memory, 1, 0, 0, 256);
        llama_memory_seq_rm(plain.memory, 1, -1, -1);
        if (model == "hybrid") llama_memory_seq_add(plain.memory, 0, 256, -1, 256 - 1000);
        CHECK(is_silently_wrong(plain, setup));
    });
    each_model({"window", "hybrid", "recurrent"}, {true}, [](auto &model, Setup setup) {
        Engine engine(setup);
        engine.restore(prompt);
        engine.feed(0, prompt);
        CHECK(engine.serve(prompt) == (model == "window" ? 960 : 0));
        CHECK(distance(follow(engine, prompt), cold(setup, prompt)) < drift);
        CHECK(serve_right(engine, setup, shorter) == 0 && serve_right(engine, setup, shorter) == 256);
    });
}

TEST(a_tail_is_not_resumed_without_its_blocks) {
    each_model({"window", "hybrid"}, {true}, [](auto &, Setup setup) {
        Plain plain(setup);
        plain.feed(0, shorter, 256);
        const Bytes tail = tail_of(plain);
        llama_memory_clear(plain.memory, true);
        llama_state_seq_set_data_ext(plain.ctx, tail.data(), tail.size(), 0,
                                     LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
        CHECK(is_silently_wrong(plain, setup));

        Engine engine(setup);
        engine.serve(shorter);
        const auto cache = cache_of(engine.store, setup);
        cache.acquire(cache.sequence(shorter)).reject(0);
        CHECK(serve_right(engine, setup, shorter) == 0 && serve_right(engine, setup, shorter) == 256);
    });
}

// The store has checkpoints at 128 and 256 tokens. `spoil` gets each part that only the second needs.
static void check_falls_back(
    const std::function<void(const Engine &, const kvloft::Cache &, uint32_t space)> &spoil,
    uint64_t kvloft::llama::Counters::*count) {
    each_model([&](auto &, Setup setup) {
        setup.options.checkpoint_interval = 2 * block;
        Engine engine(setup);
        const auto cache = cache_of(engine.store, setup);
        engine.store.purge_prefix("kv1/");
        engine.serve(shorter);
        const bool is_whole = cache.acquire(cache.sequence(shorter)).parts() == 1;
        const bool has_every_block = !is_whole && setup.path == tiny("window");
        for (uint32_t space = 0; space < (is_whole ? 1 : 2); space++) {
            spoil(engine, cache, space);
            CHECK(serve_right(engine, setup, shorter) == (has_every_block ? 192 : 128));
            CHECK(engine.cache.counters().*count == space + 1 && serve_right(engine, setup, shorter) == 256);
        }
        CHECK(engine.store.stats().pinned_bytes == 0);
    });
}

static size_t last_part(const kvloft::Cache &cache, const Prompt &tokens, uint32_t space) {
    const kvloft_parts parts = cache.acquire(cache.sequence(tokens)).parts_of(space);
    return parts.first_part + parts.n_parts - 1;
}

static Bytes last_object(const kvloft::Cache &cache, const Prompt &tokens, uint32_t space) {
    return stored_part(cache, tokens, last_part(cache, tokens, space));
}

static void replace_last(const kvloft::Cache &cache, uint32_t space, const Bytes &bytes) {
    const auto keys = cache.sequence(shorter);
    const Bytes block = last_object(cache, shorter, 0),
                tail = stored_part(cache, shorter, cache.acquire(keys).parts() - 1);
    const bool has_tail = cache.acquire(keys).parts() > 1;
    CHECK(cache.evict(keys.key(3)).outcome == KVLOFT_EVICT_DONE);
    for (uint32_t at = 0; at < (has_tail ? 2 : 1); at++) {
        const Bytes &object = at == space ? bytes : at == 0 ? block : tail;
        CHECK(cache.publish(keys, 3, object.data(), object.size(), {{at, 0}, 0, {}}) ==
              KVLOFT_PUBLISH_STORED);
    }
}

TEST(a_damaged_part_gives_the_checkpoint_before) {
    check_falls_back([](auto &, auto &cache, uint32_t space) { damage(last_object(cache, shorter, space)); },
                     &kvloft::llama::Counters::faults);
}

TEST(a_part_of_another_length_gives_the_checkpoint_before) {
    check_falls_back(
        [](auto &, auto &cache, uint32_t space) {
            replace_last(cache, space, last_object(cache, branch_of(shorter, 128, 129), space));
        },
        &kvloft::llama::Counters::objects_rejected);
}

TEST(a_part_that_llama_cpp_refuses_gives_the_checkpoint_before) {
    check_falls_back(
        [](auto &, auto &cache, uint32_t space) {
            Bytes bytes = last_object(cache, shorter, space);
            bytes[0] ^= 1;
            replace_last(cache, space, bytes);
        },
        &kvloft::llama::Counters::objects_rejected);
}

TEST(damage_before_the_window_costs_no_tokens) {
    const Setup setup = setup_of("window", true);
    Engine engine(setup);
    engine.serve(prompt);
    damage(last_object(cache_of(engine.store, setup), branch_of(prompt, 320, 321), 1));
    CHECK(engine.serve(prompt) == 960 && distance(follow(engine, prompt), cold(setup, prompt)) < drift);
    CHECK(engine.cache.counters().faults == 1);
}

TEST(a_full_context_keeps_no_half_of_a_restore) {
    each_model({"window", "hybrid"}, {true}, [](auto &, Setup setup) {
        setup.context.n_ctx = 1024;
        Engine engine(setup);
        engine.serve(shorter);
        engine.serve(prompt);
        engine.cache.trim(0, 0);
        engine.feed(1, prompt_of(1024 - 300, 2));
        CHECK(engine.restore(prompt) == 256 && engine.cache.counters().objects_rejected == 0);
        CHECK(distance(follow(engine, {prompt.begin(), prompt.begin() + 260}),
                       cold(setup, {prompt.begin(), prompt.begin() + 260})) < drift);
    });
}

TEST(recurrent_state_that_an_abort_left_half_done_is_dropped) {
    each_model({"recurrent", "hybrid"}, {true, false}, [](auto &, Setup setup) {
        Engine engine(setup);
        engine.restore(prompt_of(200, 2), 1);
        engine.feed(1, prompt_of(100, 2));
        engine.restore(shorter);
        const auto in_the_last_ubatch = [](void *self) {
            return static_cast<Engine *>(self)->length(0) == 256;
        };
        llama_set_abort_callback(engine.ctx, in_the_last_ubatch, &engine);
        CHECK(engine.cache.prefill(0) == 2 && engine.length(0) == 0);
        CHECK(engine.cache.counters().objects_published <= 1 && engine.cache.why_unpublished(1));
        llama_set_abort_callback(engine.ctx, nullptr, nullptr);
        engine.cache.trim(1, 0);
        CHECK(engine.cache.prefill(0) == 0 && follow(engine, shorter) == cold(setup, shorter));
        CHECK(serve_right(engine, setup, shorter) == 256);
    });
}

TEST(a_sequence_with_a_tail_that_was_changed_without_the_cache_is_not_published) {
    const std::function<void(Engine &)> changes[] = {
        [](Engine &engine) { llama_memory_seq_rm(engine.memory, 0, 0, 1); },
        [](Engine &engine) {
            const Bytes tail = tail_of(engine);
            engine.feed(0, shorter, 110);
            llama_state_seq_set_data_ext(engine.ctx, tail.data(), tail.size(), 0,
                                         LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
        },
    };
    for (const auto &change : changes) {
        each_model({"window", "hybrid"}, {true, false}, [&](auto &, Setup setup) {
            Engine engine(setup);
            engine.store.purge_prefix("kv1/");
            engine.restore(shorter);
            engine.feed(0, shorter, 100);
            const uint64_t published = engine.cache.counters().objects_published;
            change(engine);
            engine.feed(0, shorter, 256);
            CHECK(engine.cache.counters().objects_published == published);
            CHECK(serve_right(engine, setup, shorter) <= block);
        });
    }
}

// Its first lease pins more than half of the store, so it gets no second.
TEST(a_window_does_without_its_history_when_the_store_is_busy) {
    Setup setup = setup_of("window", true);
    setup.url = scratch("small?size=3MiB");
    setup.options.checkpoint_interval = 4096;
    const Prompt longer = prompt_of(7 * ring + 1);
    Engine engine(setup);
    engine.serve(longer);
    const Logits first = follow(engine, longer);
    CHECK(engine.serve(longer) == 7 * ring &&
          llama_memory_seq_pos_min(engine.memory, 0) == 7 * ring - window);
    CHECK(distance(follow(engine, longer), first) < drift && engine.cache.counters().faults == 0);
}

TEST(with_swa_full_a_restored_sequence_is_cut_back_anywhere) {
    each_model({"full-window"}, {true, false}, [](auto &, Setup setup) {
        Engine(setup).serve(prompt);
        Engine engine(setup);
        CHECK(engine.serve(prompt) == 960);
        engine.cache.trim(0, 256);
        CHECK(follow(engine, shorter) == cold(setup, shorter));
    });
}

TEST(a_chat_outlives_its_older_whole_checkpoints) {
    Setup setup = setup_of("hybrid", false);
    setup.url = scratch("small?size=2MiB");
    Engine engine(setup);
    for (size_t turn = 0; turn < 15; turn++)
        CHECK(engine.serve(prompt_of((turn + 1) * block + 1)) == turn * block);
    CHECK(engine.cache.counters().faults == 0);
}

// Two slots share batches of any size, are reused, and are trimmed, over a store that is too small.
TEST(an_engine_that_does_anything_gets_right_logits) {
    each_model(
        {"window", "full-window", "recurrent", "hybrid", "hybrid-window"}, {true, false},
        [](auto &, Setup setup) {
            std::mt19937 random(1);
            setup.url = scratch("small?size=3MiB");
            setup.options.checkpoint_interval = 3 * block;
            Engine engine(setup);
            const Prompt trunks[] = {prompt_of(700, 1), branch_of(prompt, 200, 700, 2),
                                     branch_of(prompt, 450, 700, 3)};
            std::vector<Logits> expected;
            for (const Prompt &trunk : trunks) {
                Plain plain(setup);
                Run run(0, trunk, 0, true);
                const llama_batch batch = run.batch();
                std::fill_n(batch.logits, batch.n_tokens, 1);
                CHECK(llama_decode(plain.ctx, batch) == 0);
                expected.emplace_back(llama_get_logits(plain.ctx),
                                      llama_get_logits(plain.ctx) + 512 * trunk.size());
            }
            size_t chosen[2] = {};
            llama_batch batch = llama_batch_init(1400, 0, 1);
            for (int round = 0; round < 40; round++) {
                std::vector<std::pair<int32_t, const float *>> outputs;
                batch.n_tokens = 0;
                for (llama_seq_id seq = 0; seq < 2; seq++) {
                    if (engine.cache.why_unpublished(seq) || engine.length(seq) == 700 || random() % 5 == 0) {
                        const Prompt &trunk = trunks[chosen[seq] = random() % 3];
                        engine.restore({trunk.begin(), trunk.begin() + 1 + random() % 700}, seq);
                    } else if (random() % 4 == 0) {
                        const size_t before = engine.length(seq), n_tokens = 1 + random() % before;
                        try {
                            engine.cache.trim(seq, n_tokens);
                            CHECK(engine.length(seq) == n_tokens);
                        } catch (const kvloft::Error &error) {
                            CHECK(error.status() == KVLOFT_ERROR_UNSUPPORTED && engine.length(seq) == before);
                        }
                    }
                    const size_t begin = engine.length(seq),
                                 stop = random() % 4 ? engine.cache.next_stop(seq) : 700;
                    const size_t end = std::min<size_t>({begin + 1 + random() % 250, stop, 700});
                    for (size_t at = begin; at < end; at++, batch.n_tokens++) {
                        const int32_t index = batch.n_tokens;
                        batch.token[index] = trunks[chosen[seq]][batch.pos[index] = at];
                        batch.n_seq_id[index] = 1, batch.seq_id[index][0] = seq;
                        batch.logits[index] = at == begin || at + 1 == end;
                        if (batch.logits[index])
                            outputs.emplace_back(index, &expected[chosen[seq]][512 * at]);
                    }
                }
                CHECK(engine.cache.decode(batch) == 0);
                for (const auto &[index, logits] : outputs) {
                    // llama.cpp itself gets some of these wrong, so they must not reach the store.
                    if (const char *why = engine.cache.why_unpublished(batch.seq_id[index][0])) {
                        CHECK(strstr(why, "lost some of its window"));
                        continue;
                    }
                    const float *got = llama_get_logits_ith(engine.ctx, index);
                    CHECK(distance({got, got + 512}, {logits, logits + 512}) < drift);
                }
            }
            llama_batch_free(batch);
            CHECK(engine.cache.counters().tokens_restored > 500 &&
                  engine.cache.counters().objects_rejected == 0);
        });
}
