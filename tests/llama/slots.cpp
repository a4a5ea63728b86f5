// Slots that keep their state between requests, and the server of examples/server that is built on them.
#include "../../examples/server/server.hpp"
#include "models.hpp"

using example::Reply;
using example::Server;

static const Prompt trunk = prompt_of(700);

static Prompt head(size_t n_tokens) { return {trunk.begin(), trunk.begin() + n_tokens}; }

static size_t resume(Engine &engine, const Prompt &prompt, const Scope &scope = {},
                     const Adapters &adapters = Adapters::none()) {
    const size_t reused = engine.cache.resume(0, prompt, adapters, scope), before = tokens_decoded;
    CHECK(engine.length(0) == reused && engine.cache.prefill(0) == 0);
    CHECK(tokens_decoded - before == prompt.size() - reused);
    return reused;
}

static void each_kind(const std::function<void(const std::string &, Setup)> &check) {
    each_model({"dense", "window", "recurrent", "hybrid"}, {true, false}, check);
}

TEST(a_slot_keeps_its_chat_and_goes_on_publishing_it) {
    each_kind([](auto &model, Setup setup) {
        Engine engine(setup), other(setup);
        engine.store.purge_prefix("kv1/");
        CHECK(resume(engine, head(100)) == 0);
        engine.feed(0, trunk, 140);
        CHECK(engine.cache.held(0, head(150), Adapters::none()) == 140 && resume(engine, head(150)) == 140);
        // The reply passes the next boundary.
        engine.feed(0, trunk, 3 * block);
        CHECK(other.restore(head(200)) == 3 * block);

        // The store loses everything, and gets it back.
        engine.store.purge_prefix("kv1/");
        CHECK(resume(engine, head(300)) == 3 * block && engine.cache.counters().tokens_restored == 0);
        CHECK(engine.cache.counters().tokens_kept == 140 + 3 * block);
        const Logits expected = cold(setup, head(300));
        CHECK(distance(follow(engine, head(300)), expected) < drift);
        CHECK(other.serve(head(300)) == 4 * block && distance(follow(other, head(300)), expected) < drift);

        // An edit of the last turn, to which recurrent state cannot go back.
        const Prompt edited = branch_of(trunk, 280, 310);
        CHECK(resume(engine, edited) == (model == "dense" || model == "window" ? 280 : 4 * block));
        CHECK(distance(follow(engine, edited), cold(setup, edited)) < drift);

        other.serve(head(450));
        CHECK(resume(engine, head(450)) == 7 * block);
        CHECK(distance(follow(engine, head(450)), cold(setup, head(450))) < drift);
    });
}

TEST(a_slot_keeps_nothing_for_another_scope_or_after_a_change_from_outside) {
    Engine engine;
    const Lora lora = Lora::load(engine.store, engine.model, tiny("lora"));
    const kvloft::Digest image = kvloft::digest("image", 5);
    const Prompt prompt = head(block - 1);
    for (const Scope &scope :
         {Scope(), Scope().salt("a"), Scope().salt("b"), Scope().media(image, 1, 2),
          Scope().media(image, 2, 2), Scope().adapter(image, 1), Scope().adapter(image, 2)})
        CHECK(resume(engine, prompt, scope) == 0 && resume(engine, prompt, scope) == block - 2);
    CHECK(resume(engine, prompt) == 0 && resume(engine, prompt, {}, Adapters::none().lora(lora)) == 0);

    CHECK(resume(engine, prompt) == 0);
    llama_memory_seq_rm(engine.memory, 0, 10, 11);
    CHECK(resume(engine, prompt) == 0);

    engine.restore(prompt_of(block - 1, 2), 1);
    CHECK(engine.cache.prefill(1) == 0);
    const Bytes foreign = engine.state(1);
    CHECK(llama_state_seq_set_data(engine.ctx, foreign.data(), foreign.size(), 0) == foreign.size());
    CHECK(resume(engine, prompt) == 0);
    THROWS(engine.cache.resume(0, Prompt(), Adapters::none()), INVALID, "the prompt is empty");
}

TEST(a_purge_of_the_identity_or_the_tenant_leaves_nothing) {
    each_kind([](auto &, Setup setup) {
        Engine engine(setup);
        const auto stored = [&] { return engine.store.stats().objects; };
        // What is left is the digests of the files.
        const uint64_t digests = stored();
        engine.serve(head(200), Adapters::none(), Scope().salt("a"));
        CHECK(engine.store.purge_salt("a") >= 3 && stored() == digests);
        engine.serve(head(200));
        CHECK(engine.store.purge_identity(engine.cache.identity()) >= 3 && stored() == digests);
    });
}

TEST(a_prefetch_brings_a_prompt_into_the_fastest_tier) {
    each_kind([](auto &, Setup setup) {
        Engine(setup).serve(head(200));
        Setup fast = setup;
        fast.url = scratch("fast?size=16MiB");
        setup.url = fast.url + ";" + setup.url;
        const Engine stacked(setup);
        Engine alone(fast);
        CHECK(alone.restore(head(200)) == 0);
        stacked.cache.prefetch(head(200), Adapters::none());
        CHECK(stacked.store.stats().pinned_bytes == 0 && alone.restore(head(200)) == 3 * block);
    });
}

TEST(a_prefetch_leaves_a_restore_no_window_to_fetch) {
    for (const char *kind : {"window", "full-window"}) {
        Setup setup = setup_of(kind, true);
        Engine(setup).serve(head(520));
        setup.url = scratch(std::string(kind) + "-fast?size=32MiB") + ";" + setup.url;
        Engine stacked(setup);
        stacked.cache.prefetch(head(520), Adapters::none());
        const uint64_t objects = stacked.store.stats().objects;
        CHECK(stacked.restore(head(520)) == 8 * block && stacked.store.stats().objects == objects);
    }
}

TEST(a_window_shorter_than_a_block_is_stored_though_a_neighbour_takes_its_cells) {
    Setup setup = setup_of("window", true);
    setup.options.block_tokens = 2 * window;
    Engine engine(setup), next(setup);
    engine.restore(head(520));
    engine.feed(0, trunk, 2 * window);
    engine.feed(0, trunk, 500);
    engine.restore(prompt_of(600, 2), 1);
    CHECK(engine.cache.prefill(1) == 0 && llama_memory_seq_pos_min(engine.memory, 0) > 300);
    CHECK(engine.cache.prefill(0) == 0 && next.serve(head(520)) == 4 * window);
    CHECK(distance(follow(next, head(520)), cold(setup, head(520))) < drift);
    THROWS(next.cache.trim(0, 3 * window), UNSUPPORTED, "window");
}

struct Service : Plain {
    static Setup with_slots(Setup setup) {
        setup.context.n_seq_max = Server::n_slots + setup.context.kv_unified;
        return setup;
    }
    explicit Service(const Setup &setup)
        : Plain(with_slots(setup)),
          store(kvloft::Store::connect(setup.url)),
          server(store, ctx, with_slots(setup).origin()) {}

    Reply ask(const std::string &tenant, const Prompt &prompt) {
        return server.complete(tenant, prompt, [](const Reply &reply) { return reply.tokens.size() < 6; });
    }

    kvloft::Store store;
    Server server;
};

// Slots that share a batch round differently, so a token may be any that is as likely as the likeliest.
static void check_against_cold(Plain &plain, Prompt tokens, const Reply &reply) {
    CHECK(reply.tokens.size() == 6);
    for (const llama_token token : reply.tokens) {
        const Logits logits = follow(plain, tokens, 1);
        CHECK(*std::max_element(logits.begin(), logits.end()) - logits[token] < drift);
        tokens.push_back(token);
    }
}

// More chats than slots. Each has a tenant of its own and the same text, and gives up every second turn at
// first.
TEST(a_server_gives_cold_replies_to_tenants_that_share_nothing_but_processes_that_do) {
    each_model({"dense", "window", "hybrid"}, {true, false}, [](auto &, Setup setup) {
        constexpr size_t n_chats = 5, n_turns = 4, server_block = 256;
        Service service(setup);
        using Turns = std::vector<std::pair<Prompt, Reply>>;
        const auto chat = [&](const std::string &tenant) {
            Turns turns;
            Prompt history = head(250);
            for (size_t turn = 0; turn < n_turns; turn++) {
                for (const llama_token token : prompt_of(20, turn + 2)) history.push_back(token);
                size_t batches = turn;
                if (turn % 2) service.server.complete(tenant, history, [&](auto &) { return --batches > 0; });
                const Reply &reply = turns.emplace_back(history, service.ask(tenant, history)).second;
                history.insert(history.end(), reply.tokens.begin(), reply.tokens.end());
            }
            return turns;
        };
        // The first chat is over before the others start, so they would find its state if they could.
        std::vector<std::future<Turns>> chats;
        for (size_t tenant = 0; tenant < n_chats + 1; tenant++) {
            chats.push_back(std::async(std::launch::async, chat, std::to_string(tenant)));
            chats[0].wait();
        }
        std::set<Prompt> checked;
        for (auto &result : chats) {
            const Turns turns = result.get();
            for (size_t turn = 0; turn < n_turns; turn++)
                CHECK(turn > 0 || is_second_process() ? turns[turn].second.reused >= server_block
                                                      : turns[turn].second.reused == 0);
            Prompt whole = turns.back().first;
            whole.insert(whole.end(), turns.back().second.tokens.begin(), turns.back().second.tokens.end());
            if (!checked.insert(whole).second) continue;
            Plain plain(setup);
            for (const auto &[prompt, reply] : turns) check_against_cold(plain, prompt, reply);
        }
        CHECK(service.store.stats().pinned_bytes == 0);
    });
    CHECK(is_second_process() || passes_in_second_process());
}

TEST(a_server_outlives_clients_that_abort_or_are_wrong) {
    each_kind([](auto &, Setup setup) {
        Service service(setup);
        const auto fails = [&](const Prompt &prompt, const example::WantsMore &wants_more) {
            try {
                service.server.complete("a", prompt, wants_more);
            } catch (const std::exception &) {
                return true;
            }
            return false;
        };
        CHECK(fails({}, {}) && fails({512}, {}) && fails(prompt_of(1024), {}));
        CHECK(fails(head(10), [](auto &) -> bool { throw std::runtime_error("the socket closed"); }));

        const Reply first = service.ask("a", head(300));
        // Other tenants take every slot, and go away in mid-prompt.
        for (const char *tenant : {"b", "c", "d", "e"})
            CHECK(service.server.complete(tenant, head(300), [](auto &) { return false; }).tokens.empty());
        const Reply gone = service.server.complete("a", head(400), [](auto &) { return false; });
        CHECK(gone.reused == 256 && gone.tokens.empty() && service.store.stats().pinned_bytes == 0);
        // The same client comes back, and has lost no work.
        const Reply again = service.ask("a", head(400));
        CHECK(again.reused == 256 + block);
        Plain plain(setup);
        check_against_cold(plain, head(400), again);
    });
}
