// The prefix cache against a chain of SHA-256 keys: over a file for each block, or over a map and an LRU
// list.
#include <unistd.h>

#include <list>
#include <numeric>
#include <unordered_map>

#include "api.hpp"

namespace api {
namespace {

using RawSequence = kvloft::detail::Owned<kvloft_sequence, kvloft_sequence_free>;

RawSequence sequence_in_c(const kvloft::Cache &cache, const Tokens &tokens) {
    kvloft_sequence *sequence;
    check(kvloft_sequence_new(cache.handle(), tokens.data(), tokens.size(), nullptr, &sequence));
    return RawSequence(sequence);
}

kvloft_match_result search_in_c(decltype(&kvloft_cache_match) call, const kvloft::Cache &cache,
                                const RawSequence &sequence) {
    auto request = sized<kvloft_match_request>();
    auto result = sized<kvloft_match_result>();
    request.sequence = sequence.get();
    return check(call(cache.handle(), &request, &result, nullptr)), result;
}

std::vector<std::string> plain_keys(const Tokens &tokens, size_t block) {
    std::vector<std::string> keys;
    for (size_t at = 0; at + block <= tokens.size(); at += block)
        keys.push_back(sha256(keys.empty() ? std::string_view("model") : keys.back(),
                              {reinterpret_cast<const char *>(&tokens[at]), block * sizeof tokens[0]}));
    return keys;
}

void time_blobs(Bench &bench, size_t n_tokens, uint32_t block, size_t size) {
    const size_t n_blocks = n_tokens / block;
    const std::string input = " " + std::to_string(n_blocks) + " x " + size_name(size),
                      files = bench.memory + "/files/";
    empty_directory(files);
    const auto store = kvloft::Store::connect(bench.memory + "/blobs?size=96MiB");
    const auto cache = kvloft::Cache::open(model(), kvloft::CacheOptions().block_tokens(block).store(store));
    const Tokens tokens = random_tokens(n_tokens, 1);
    const Buffer state(n_blocks * size);
    const auto state_of = [&](size_t index) { return state.data() + index * size; };

    const auto each_file = [&](auto work) {
        return [&, work] {
            uint64_t done = 0;
            for (const std::string &key : plain_keys(tokens, block)) {
                std::string path = files;
                for (const uint8_t byte : key)
                    path += "0123456789abcdef"[byte >> 4], path += "0123456789abcdef"[byte & 15];
                done += work(path, state_of(done)) > 0;
            }
            return done;
        };
    };
    const auto write_files = each_file([&](auto &path, char *data) { return write_file(path, data, size); });
    const auto publish_c = [&] {
        const RawSequence sequence = sequence_in_c(cache, tokens);
        auto request = sized<kvloft_publish_request>();
        auto result = sized<kvloft_publish_result>();
        request.sequence = sequence.get();
        request.size = size;
        uint64_t stored = 0;
        for (; request.block < n_blocks; request.block++) {
            request.data = state_of(request.block);
            check(kvloft_cache_publish(cache.handle(), &request, &result, nullptr));
            stored += result.outcome == KVLOFT_PUBLISH_STORED;
        }
        return stored;
    };
    const auto publish = [&] {
        const auto sequence = cache.sequence(tokens);
        uint64_t stored = 0;
        for (size_t index = 0; index < n_blocks; index++)
            stored += cache.publish(sequence, index, state_of(index), size) == KVLOFT_PUBLISH_STORED;
        return stored;
    };
    const auto empty = [&] { store.purge_prefix(""); };
    bench.compare("blobs publish" + input, {{"C", publish_c, empty},
                                            {"C++", publish, empty},
                                            {"sha256-files", write_files, [&] { empty_directory(files); }}});

    publish(), write_files();
    bench.compare(
        "blobs match" + input,
        {{"C",
          [&] {
              return search_in_c(kvloft_cache_match, cache, sequence_in_c(cache, tokens)).n_tokens / block;
          }},
         {"C++", [&] { return cache.match(cache.sequence(tokens)).n_tokens / block; }},
         {"sha256-files", each_file([](auto &path, char *) { return access(path.c_str(), F_OK) == 0; })}});

    const auto restore_c = [&] {
        const auto found = search_in_c(kvloft_cache_acquire, cache, sequence_in_c(cache, tokens));
        for (size_t part = 0; part < found.n_parts; part++) {
            kvloft_borrow *borrow;
            const void *data;
            size_t borrowed;
            check(kvloft_lease_borrow(cache.handle(), found.lease, part, 0, &borrow));
            check(kvloft_borrow_bytes(borrow, &data, &borrowed));
            std::memcpy(state_of(part), data, borrowed);
            check(kvloft_borrow_release(borrow));
        }
        return check(kvloft_lease_release(cache.handle(), found.lease)), found.n_parts;
    };
    const auto restore = [&] {
        const auto lease = cache.acquire(cache.sequence(tokens));
        for (size_t part = 0; part < lease.parts(); part++) {
            const auto borrow = lease.borrow(part);
            std::memcpy(state_of(part), borrow.data(), borrow.size());
        }
        return lease.parts();
    };
    bench.compare(
        "blobs restore" + input,
        {{"C", restore_c}, {"C++", restore}, {"sha256-files", each_file([&](auto &path, char *data) {
                                                  return read_file(path, data, size);
                                              })}});
}

// The prefix cache that an engine writes for itself.
class PlainPages {
public:
    explicit PlainPages(size_t n_pages) : n_pages_(n_pages) {}

    // Gives how many blocks it found.
    size_t serve(const std::vector<std::string> &keys) {
        size_t hits = 0;
        // Each block goes behind the one before it, so that tails are evicted first.
        auto place = recent_.begin();
        for (const std::string &key : keys) {
            auto [entry, is_new] = blocks_.try_emplace(key);
            if (is_new) entry->second = recent_.insert(place, {&entry->first, take_page()});
            else recent_.splice(place, recent_, entry->second), hits++;
            place = std::next(entry->second);
        }
        return hits;
    }

private:
    using List = std::list<std::pair<const std::string *, uint32_t>>;

    uint32_t take_page() {
        if (recent_.size() < n_pages_) return recent_.size();
        const auto [key, page] = recent_.back();
        recent_.pop_back();
        blocks_.erase(blocks_.find(*key));
        return page;
    }

    const size_t n_pages_;
    List recent_;
    std::unordered_map<std::string, List::iterator> blocks_;
};

// Prompts share their first half. There is room for about half of them, so each finds that and evicts for the
// rest.
void time_resident(Bench &bench, size_t n_prompts, size_t n_tokens, uint32_t block) {
    const size_t n_blocks = n_tokens / block, n_pages = n_prompts * n_blocks / 4;
    std::vector<Tokens> prompts;
    for (size_t index = 0; index < n_prompts; index++) {
        const Tokens &prompt = prompts.emplace_back(random_tokens(n_tokens, index));
        std::copy_n(prompts[0].begin(), index ? prompt.size() / 2 : 0, prompts.back().begin());
    }
    const kvloft::ResidentCache cache(model(), kvloft::CacheOptions().block_tokens(block),
                                      kvloft::ResidentOptions(n_pages).policy(KVLOFT_POLICY_LRU));
    std::vector<uint32_t> free(n_pages), held(n_blocks), freed(n_blocks);
    std::iota(free.begin(), free.end(), 0);
    PlainPages plain(n_pages);

    const auto request_c = [&](const Tokens &tokens) {
        const RawSequence sequence = sequence_in_c(cache, tokens);
        const kvloft_lease lease = search_in_c(kvloft_cache_acquire, cache, sequence).lease;
        size_t hits;
        check(kvloft_lease_consume(cache.handle(), lease, sequence.get()));
        check(kvloft_sequence_pages(sequence.get(), 0, held.data(), n_blocks, &hits));
        const size_t wanted = n_blocks - hits;
        if (free.size() < wanted) {
            auto evict = sized<kvloft_evict_request>();
            auto evicted = sized<kvloft_evict_result>();
            evict.target_bytes = evict.capacity = wanted - free.size();
            evict.out_pages = freed.data();
            check(kvloft_cache_evict(cache.handle(), &evict, &evicted));
            free.insert(free.end(), freed.begin(), freed.begin() + evicted.n_pages);
        }
        auto publish = sized<kvloft_publish_request>();
        auto result = sized<kvloft_publish_result>();
        publish.sequence = sequence.get();
        publish.block = hits;
        publish.pages = &*(free.end() - wanted);
        publish.n_pages = wanted;
        publish.out_freed = freed.data();
        check(kvloft_cache_publish(cache.handle(), &publish, &result, nullptr));
        return free.resize(free.size() - wanted), hits;
    };
    const auto request = [&](const Tokens &tokens) {
        auto sequence = cache.sequence(tokens);
        cache.acquire(sequence).consume(sequence);
        const size_t hits = sequence.pages().size(), wanted = n_blocks - hits;
        if (const size_t lacking = wanted - std::min(wanted, free.size())) {
            const auto evicted = cache.evict_pages(lacking, lacking);
            free.insert(free.end(), evicted.pages.begin(), evicted.pages.end());
        }
        const auto placed = cache.publish_pages(sequence, hits, {&*(free.end() - wanted), wanted});
        return free.resize(free.size() - placed.n_stored), hits;
    };
    const auto each = [&](auto serve) {
        return [&, serve] {
            uint64_t hits = 0;
            for (const Tokens &prompt : prompts) hits += serve(prompt);
            return hits;
        };
    };
    const auto in_plain = each([&](const Tokens &tokens) { return plain.serve(plain_keys(tokens, block)); });
    each(request)(), in_plain();
    bench.compare(
        "resident requests " + std::to_string(n_prompts) + " x " + std::to_string(n_tokens) + " tokens",
        {{"C", each(request_c)}, {"C++", each(request)}, {"sha256-map", in_plain}});
}

}  // namespace

void blobs_group(Bench &bench) {
    time_blobs(bench, 1'111, 48, 3'001);
    time_blobs(bench, 99'999, 320, 150'003);
}

void resident_group(Bench &bench) {
    time_resident(bench, 90, 101, 24);
    time_resident(bench, 30, 70'001, 40);
}

}  // namespace api
