// The index against a hash map from each block to its workers, and the filter against a hash set.
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "api.hpp"

namespace api {
namespace {

constexpr uint32_t block = 24;
using Hashes = std::vector<uint64_t>;

// Gives `visit` each block's hash, chained, until it says false.
template <class Visit>
void each_plain_hash(const Tokens &tokens, Visit visit) {
    uint64_t chain = 0;
    for (size_t at = 0; at + block <= tokens.size(); at += block) {
        const std::string_view bytes(reinterpret_cast<const char *>(&tokens[at]), block * sizeof tokens[0]);
        if (!visit(chain = chain * 0x9e3779b97f4a7c15 + std::hash<std::string_view>()(bytes))) return;
    }
}

Hashes plain_hashes(const Tokens &tokens) {
    Hashes hashes;
    each_plain_hash(tokens, [&](uint64_t hash) { return hashes.push_back(hash), true; });
    return hashes;
}

// Prompt `i` lies on worker `i`, and all share their first fifth.
struct Fleet {
    Fleet(size_t n_workers, size_t n_tokens)
        : input(" " + std::to_string(n_workers) + " x " + std::to_string(n_tokens) + " tokens"),
          n_blocks(n_tokens / block) {
        const Tokens shared = random_tokens(n_tokens / 5, n_workers);
        for (uint64_t worker = 0; worker < n_workers; worker++) {
            std::copy(shared.begin(), shared.end(),
                      prompts.emplace_back(random_tokens(n_tokens, worker)).begin());
            ids.push_back(plain_hashes(prompts.back()));
            keys.push_back(kvloft::Prompt(prompts.back()).chain_hashes(block));
            raw.push_back(kvloft::Prompt(prompts.back()).raw());
            candidates.push_back({worker, 0, 0, 0, 0});
        }
    }

    // Adds up what `work` gives for each worker.
    template <class Work>
    auto each(Work work) const {
        return [this, work] {
            uint64_t sum = 0;
            for (uint64_t worker = 0; worker < prompts.size(); worker++) sum += work(worker);
            return sum;
        };
    }

    const std::string input;
    const size_t n_blocks;
    std::vector<Tokens> prompts;
    std::vector<Hashes> ids, keys;
    std::vector<kvloft_prompt> raw;
    std::vector<kvloft::Candidate> candidates;
};

void time_index(Bench &bench, const Fleet &f) {
    const size_t n_workers = f.prompts.size();
    Hashes hashes(f.n_blocks);
    size_t count;
    const auto hash_c = [&](size_t i) {
        return check(kvloft_routing_hashes(&f.raw[i], block, nullptr, hashes.data(), f.n_blocks, &count)),
               count;
    };
    bench.compare(
        "index hashes" + f.input,
        {{"C", f.each(hash_c)},
         {"C++", f.each([&](size_t i) { return kvloft::Prompt(f.prompts[i]).chain_hashes(block).size(); })},
         {"std-hash", f.each([&](size_t i) { return plain_hashes(f.prompts[i]).size(); })}});

    const auto index = kvloft::Index::open(block);
    using Map = std::unordered_map<uint64_t, std::vector<uint32_t>>;
    Map map;
    const auto insert_c = f.each([&](size_t i) {
        check(kvloft_index_insert(index.get(), {i, 0}, KVLOFT_INDEX_DEVICE, nullptr, f.ids[i].data(),
                                  f.n_blocks, &f.raw[i]));
        return 1;
    });
    const auto insert = f.each([&](size_t i) { return index.insert(i, {}, f.ids[i], f.prompts[i]), 1; });
    const auto insert_plain = f.each([&](size_t i) {
        return each_plain_hash(f.prompts[i], [&](uint64_t hash) { return map[hash].push_back(i), true; }), 1;
    });
    const auto clear = f.each([&](size_t i) { return index.clear(i), 1; });
    const auto refill_plain = [&] { map.clear(), insert_plain(); };
    bench.compare(
        "index insert" + f.input,
        {{"C", insert_c, clear}, {"C++", insert, clear}, {"map", insert_plain, [&] { map.clear(); }}});

    insert(), refill_plain();
    std::vector<kvloft::Overlap> overlaps(n_workers);
    std::vector<uint32_t> scores;
    const auto score = [&](size_t i) {
        scores.assign(n_workers, 0);
        uint32_t depth = 0;
        each_plain_hash(f.prompts[i], [&](uint64_t hash) {
            const auto found = map.find(hash);
            if (found == map.end()) return false;
            for (const uint32_t worker : found->second) scores[worker] += scores[worker] == depth;
            return depth++, true;
        });
    };
    const auto query_c = [&](size_t i) {
        check(kvloft_index_query(index.get(), &f.raw[i], overlaps.data(), n_workers, &count));
        return overlaps[i].device_blocks;
    };
    bench.compare(
        "index query" + f.input,
        {{"C", f.each(query_c)},
         {"C++", f.each([&](size_t i) { return index.query(f.prompts[i], overlaps)[i].device_blocks; })},
         {"map", f.each([&](size_t i) { return score(i), scores[i]; })}});
    const auto route_c = [&](size_t i) {
        auto choice = sized<kvloft_choice>();
        check(kvloft_index_route(index.get(), &f.raw[i], f.candidates.data(), n_workers,
                                 sizeof(kvloft_candidate), nullptr, &choice));
        return choice.candidate == i;
    };
    const auto route_plain = [&](size_t i) {
        return score(i), std::max_element(scores.begin(), scores.end()) == scores.begin() + i;
    };
    bench.compare(
        "index route" + f.input,
        {{"C", f.each(route_c)},
         {"C++", f.each([&](size_t i) { return index.route(f.prompts[i], f.candidates).candidate == i; })},
         {"map", f.each(route_plain)}});

    const auto reload_c = [&] {
        std::vector<uint8_t> dump;
        check(kvloft_index_dump(index.get(), keep_bytes, &dump));
        auto options = sized<kvloft_index_options>();
        options.block_tokens = block;
        options.dump = dump.data();
        options.dump_size = dump.size();
        kvloft_index *loaded;
        check(kvloft_index_open(&options, &loaded));
        return kvloft_index_close(loaded) == KVLOFT_OK;
    };
    const auto reload_plain = [&] {
        std::vector<std::pair<uint64_t, uint32_t>> dump;
        for (const auto &[hash, workers] : map)
            for (const uint32_t worker : workers) dump.emplace_back(hash, worker);
        Map loaded(map.size());
        for (const auto &[hash, worker] : dump) loaded[hash].push_back(worker);
        return loaded.size() == map.size();
    };
    bench.compare("index dump+load" + f.input,
                  {{"C", reload_c},
                   {"C++", [&] { return kvloft::Index::load(block, index.dump()).get() != nullptr; }},
                   {"map", reload_plain}});

    const auto remove_c = [&](size_t i) {
        return check(kvloft_index_remove(index.get(), {i, 0}, KVLOFT_INDEX_DEVICE, f.ids[i].data(),
                                         f.n_blocks)),
               1;
    };
    const auto remove_plain = [&](size_t i) {
        for (const uint64_t id : f.ids[i]) {
            auto &workers = map.at(id);
            workers.erase(std::find(workers.begin(), workers.end(), i));
            if (workers.empty()) map.erase(id);
        }
        return 1;
    };
    bench.compare("index remove" + f.input,
                  {{"C", f.each(remove_c), insert},
                   {"C++", f.each([&](size_t i) { return index.remove(i, f.ids[i]), 1; }), insert},
                   {"map", f.each(remove_plain), refill_plain}});
}

void time_filter(Bench &bench, const Fleet &f) {
    const size_t capacity = f.prompts.size() * f.n_blocks;
    std::optional<kvloft::Filter> filter;
    std::unordered_map<uint64_t, uint32_t> owners;
    const auto renew = [&] { filter = kvloft::Filter::open(capacity); };
    const auto insert_c = [&](size_t i) {
        return check(kvloft_filter_insert(filter->get(), f.keys[i].data(), f.n_blocks, nullptr)), f.n_blocks;
    };
    const auto insert = f.each([&](size_t i) { return filter->insert(f.keys[i]); });
    const auto insert_plain = f.each([&](size_t i) {
        for (const uint64_t id : f.ids[i]) owners[id]++;
        return f.n_blocks;
    });
    bench.compare("filter insert" + f.input, {{"C", f.each(insert_c), renew},
                                              {"C++", insert, renew},
                                              {"set", insert_plain, [&] { owners.clear(); }}});

    renew(), insert(), insert_plain();
    const auto replica = kvloft::Replica::open(block);
    std::unordered_set<uint64_t> copy;
    const auto send_c = [&] {
        std::vector<uint8_t> message;
        check(kvloft_filter_publish(filter->get(), KVLOFT_FILTER_SNAPSHOT, keep_bytes, &message));
        return kvloft_replica_apply(replica.get(), 0, message.data(), message.size()) == KVLOFT_OK;
    };
    const auto send = [&] { return replica.apply(0, filter->snapshot()); };
    const auto send_plain = [&] {
        Hashes message;
        for (const auto &[key, count] : owners) message.push_back(key);
        return copy.insert(message.begin(), message.end()), true;
    };
    const auto retire = [&] { replica.retire(0); };
    bench.compare("filter snapshot" + f.input,
                  {{"C", send_c, retire}, {"C++", send, retire}, {"set", send_plain, [&] { copy.clear(); }}});

    send(), send_plain();
    const auto query_c = [&](size_t i) {
        auto matches = sized<kvloft_lane_matches>();
        return check(kvloft_replica_query(replica.get(), &f.raw[i], &matches)), matches.blocks[0];
    };
    const auto query_plain = [&](size_t i) {
        size_t blocks = 0;
        return each_plain_hash(f.prompts[i], [&](uint64_t hash) { return copy.count(hash) && ++blocks; }),
               blocks;
    };
    bench.compare("filter query" + f.input,
                  {{"C", f.each(query_c)},
                   {"C++", f.each([&](size_t i) { return replica.query(f.prompts[i]).blocks[0]; })},
                   {"set", f.each(query_plain)}});
}

std::array<Fleet, 2> fleets() { return {Fleet(3, 120), Fleet(190, 21'000)}; }

}  // namespace

void index_group(Bench &bench) {
    for (const Fleet &fleet : fleets()) time_index(bench, fleet);
}

void filter_group(Bench &bench) {
    for (const Fleet &fleet : fleets()) time_filter(bench, fleet);
}

}  // namespace api
