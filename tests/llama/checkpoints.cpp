// Sliding-window, recurrent and hybrid models go on as if they had been computed, from sparse checkpoints.
#include "models.hpp"

static const Prompt trunk = prompt_of(3000);

static Prompt head(size_t n_tokens) { return {trunk.begin(), trunk.begin() + n_tokens}; }

static bool has_window_blocks(const Setup &setup) {
    return setup.path == tiny("window") && setup.context.kv_unified;
}

TEST(a_chat_that_branches_resumes_in_a_fresh_process_for_each_turn) {
    // So close together, a window's checkpoints leave no gap, and it resumes at any block.
    const struct {
        Prompt prompt;
        size_t reused, reused_by_window;
    } turns[] = {
        {head(200), 0, 0},
        {head(620), 192, 192},
        {branch_of(trunk, 460, 500, 2), 256, 448},  // The interval's checkpoint.
        {branch_of(trunk, 470, 600, 3), 448, 448},  // The last turn's.
        {branch_of(trunk, 390, 600, 4), 256, 384},
        {branch_of(trunk, 400, 420, 5), 384, 384},  // Where the last turn branched.
        {head(1100), 576, 576},
        {head(1110), 1088, 1088},
    };
    if (!is_second_process()) {
        for (size_t turn = 0; turn < std::size(turns); turn++)
            CHECK(passes_in_second_process({"TURN=" + std::to_string(turn)}));
        return;
    }
    const auto &turn = turns[atoi(getenv("TURN"))];
    each_model([&](auto &, Setup setup) {
        setup = sensitive(setup);
        setup.options.checkpoint_interval = 4 * block;
        Engine engine(setup);
        const size_t expected = has_window_blocks(setup) ? turn.reused_by_window : turn.reused;
        CHECK(serve_right(engine, setup, turn.prompt) == expected);
        CHECK(engine.cache.counters().tokens_restored == expected && engine.cache.counters().faults == 0);
    });
}

TEST(warm_logits_equal_cold_at_every_window_edge) {
    each_model({"window", "full-window"}, {true, false}, [](auto &, Setup setup) {
        setup = sensitive(setup);
        Engine engine(setup);
        // Each prompt resumes at an edge, or ends on one, and is followed across it.
        for (const size_t edge : {window, 2 * window, ring, ring + window, 2 * ring}) {
            for (const size_t n_tokens : {edge - 1, edge + 1}) {
                engine.serve(head(n_tokens));
                CHECK(serve_right(engine, setup, head(n_tokens), 4) == n_tokens / block * block);
            }
        }
        // Until every restored token has left the window.
        CHECK(serve_right(engine, setup, head(ring + window + 1), window + 2) == ring + window);
        for (const size_t edge : {window - 1, window + 1}) {
            setup.context.n_ubatch = setup.options.block_tokens = edge;
            Engine(setup).serve(head(edge + 1));
            Engine next(setup);
            CHECK(serve_right(next, setup, head(edge + 1), 4) == edge);
        }
    });
}

TEST(a_window_is_exact_with_other_settings) {
    const std::function<void(Setup &)> changes[] = {
        [](Setup &s) { s.context.n_threads = 2; },
        [](Setup &s) { s.context.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED; },
        [](Setup &s) { s.context.type_k = s.context.type_v = GGML_TYPE_Q8_0; },
        // The ring of 768 wraps inside a block.
        [](Setup &s) { s.context.n_seq_max = 2, s.context.n_ubatch = 512, s.options.block_tokens = 0; },
    };
    for (const auto &change : changes) {
        Setup setup = sensitive(setup_of("window", true));
        change(setup);
        Engine engine(setup);
        engine.store.purge_prefix("kv1/");
        CHECK(engine.serve(head(1600)) == 0 && serve_right(engine, setup, head(1600)) >= 1536);
    }
}

TEST(a_window_beside_recurrent_state_is_captured_after_whole_turns_of_its_ring) {
    each_model({"hybrid-window"}, {true, false}, [](auto &, Setup setup) {
        Engine engine(setup);
        for (const auto &[n_tokens, reused] : {std::pair{200, 192}, {700, 512}, {1100, 1024}}) {
            engine.serve(head(n_tokens));
            CHECK(serve_right(engine, setup, head(n_tokens)) == size_t(reused));
        }
    });
}

TEST(llama_cpp_drifts_by_itself) {
    Setup setup = setup_of("window", false);
    const Logits on_grid = cold(setup, head(1025));
    setup.context.n_ubatch = 100;
    const float own = distance(on_grid, cold(setup, head(1025)));
    CHECK(own > 0 && own < drift);
}

TEST(blocks_repeat_no_tail_and_checkpoints_are_sparse) {
    each_model({"hybrid", "recurrent", "window"}, {true}, [](auto &model, Setup setup) {
        Engine engine(setup);
        engine.store.purge_prefix("kv1/");
        engine.restore(head(2049));
        for (size_t at; (at = engine.length(0)) < 2048;) engine.feed(0, trunk, engine.cache.next_stop(0));
        const size_t whole = engine.state(0).size();
        const size_t tail = llama_state_seq_get_size_ext(engine.ctx, 0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
        const size_t objects = model == "recurrent" ? 1 : 32 + (model == "hybrid" ? 1 : ring / block);
        const size_t stored = engine.store.stats().object_bytes;
        // All that is added to one copy of the state is each object's header.
        CHECK(engine.cache.counters().objects_published == objects && tail > 2000);
        CHECK(stored >= whole && stored < whole + 200 * objects);

        // A gap between checkpoints is filled where prompts branch.
        CHECK(serve_right(engine, setup, branch_of(trunk, 1100, 1300, 2)) == 0);
        CHECK(serve_right(engine, setup, branch_of(trunk, 1110, 1300, 3)) == 1088);
    });
}

TEST(whole_checkpoints_that_grow_lie_ever_further_apart) {
    each_model({"dense", "recurrent"}, {false}, [](auto &model, Setup setup) {
        setup.options.checkpoint_interval = block;
        Engine engine(setup);
        engine.serve(head(20 * block + 1));
        // After 1, 2, 3, 4, 8, 16 and 20 blocks.
        CHECK(engine.cache.counters().objects_published == (model == "dense" ? 7 : 20));
    });
}

TEST(generated_tokens_are_reused_up_to_the_interval) {
    each_model([](auto &, Setup setup) {
        setup.options.checkpoint_interval = 2 * block;
        Engine engine(setup), next(setup);
        Prompt chat = head(100);
        engine.serve(chat);
        engine.generate(0, chat, 40);
        CHECK(next.serve(chat) == 2 * block && distance(follow(next, chat), cold(setup, chat)) < drift);
    });
}

TEST(a_restore_fits_beside_a_live_sequence) {
    each_model({"window", "full-window", "recurrent", "hybrid"}, {true, false}, [](auto &, Setup setup) {
        const Prompt other = prompt_of(700, 2);
        Engine(setup).serve(head(1100));
        Engine engine(setup);
        engine.restore(other, 1);
        engine.feed(1, other, 690);
        CHECK(engine.serve(head(1100)) == 1088);
        CHECK(distance(follow(engine, head(1100)), cold(setup, head(1100))) < drift);
        CHECK(distance(follow(engine, other, 2, 1), cold(setup, other)) < drift);
    });
}

TEST(bad_intervals_and_blocks_name_their_cause) {
    Setup uneven = setup_of("hybrid", true), wide = setup_of("window", true);
    uneven.options.checkpoint_interval = block + 1;
    wide.options.block_tokens = ring;
    THROWS(Engine{uneven}, INVALID, "checkpoint_interval is no multiple");
    THROWS(Engine{wide}, INVALID, "lower block_tokens");
}
