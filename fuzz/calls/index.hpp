// Calls on an index, against a plain set of blocks for each worker. A block's id stands for its prefix.
#pragma once

#include <set>

#include "sequences.hpp"

namespace calls {

class IndexCalls {
public:
    // Workers from this one on are left to others.
    static constexpr uint32_t workers = 3;
    kvloft_index *handle = nullptr;

    explicit IndexCalls(Input &input) : in_(input) { open({}); }

    void step() {
        const uint32_t worker = in_.below(workers), kind = in_.below(16);
        const Numbers tokens = draw_tokens(in_, 11);
        std::vector<uint64_t> ids;
        for (size_t end = block_tokens; end <= tokens.size(); end += block_tokens)
            ids.push_back(seed_of(tokens, end, 0));
        const size_t first = in_.coin() ? 0 : in_.below(ids.size() + 1);
        if (kind < 6) insert(worker, tokens, ids, first);
        else if (kind < 8) remove(worker, ids, first);
        else if (kind < 14) query(tokens, ids);
        else if (kind < 15) clear(worker);
        else reopen();
    }

    void end() { OK(kvloft_index_close(handle)); }

private:
    uint32_t tier() { return in_.spoils() ? 3 << in_.below(30) : KVLOFT_INDEX_DEVICE; }

    kvloft_prompt prompt(const Numbers &tokens, size_t first_block) {
        auto prompt = in_.blank<kvloft_prompt>();
        prompt.flags = in_.spoils() ? 2 : 0;
        prompt.tokens = in_.pointer(tokens.data() + first_block * block_tokens);
        prompt.n_tokens = (tokens.size() / block_tokens - first_block) * block_tokens;
        return prompt;
    }

    void insert(uint32_t worker, const Numbers &tokens, const std::vector<uint64_t> &ids, size_t first) {
        if (first == ids.size()) return;
        const kvloft_prompt blocks = prompt(tokens, first);
        const kvloft_status status =
            kvloft_index_insert(in_.pointer(handle), {worker, 0}, tier(), first ? &ids[first - 1] : nullptr,
                                in_.pointer(&ids[first]), ids.size() - first, in_.pointer(&blocks));
        if (first && !held_[worker].count(ids[first - 1])) CHECK(!in_.works(status, {KVLOFT_ERROR_INVALID}));
        else if (in_.works(status)) held_[worker].insert(ids.begin() + first, ids.end());
    }

    void remove(uint32_t worker, const std::vector<uint64_t> &ids, size_t first) {
        const size_t count = in_.below(ids.size() - first + 1);
        if (in_.works(kvloft_index_remove(in_.pointer(handle), {worker, 0}, tier(),
                                          in_.pointer(ids.data() + first), count)))
            for (size_t at = first; at < first + count; at++) held_[worker].erase(ids[at]);
    }

    void clear(uint32_t worker) {
        if (in_.works(in_.coin() ? kvloft_index_clear(in_.pointer(handle), {worker, 0}, tier())
                                 : kvloft_index_remove_worker(in_.pointer(handle), {worker, 0})))
            held_[worker].clear();
    }

    void query(const Numbers &tokens, const std::vector<uint64_t> &ids) {
        const kvloft_prompt wanted = prompt(tokens, 0);
        std::vector<kvloft_overlap> overlaps(in_.spoils() ? 1 : workers + 1);
        size_t count;
        if (!in_.works(kvloft_index_query(in_.pointer(handle), &wanted, overlaps.data(), overlaps.size(),
                                          in_.pointer(&count))))
            return;
        uint32_t found[workers + 1] = {};
        for (size_t at = 0; at < count; at++) found[overlaps.at(at).worker_id] = overlaps[at].device_blocks;
        for (uint32_t worker = 0; worker < workers; worker++) {
            const auto lacks = [&](uint64_t id) { return !held_[worker].count(id); };
            CHECK(found[worker] == std::find_if(ids.begin(), ids.end(), lacks) - ids.begin());
        }
    }

    void reopen() {
        Bytes dump;
        const auto keep = [](void *dump, const uint8_t *bytes, size_t size) {
            static_cast<Bytes *>(dump)->assign(bytes, bytes + size);
        };
        if (in_.works(kvloft_index_dump(in_.pointer(handle), keep, &dump))) end(), open(dump);
    }

    void open(const Bytes &dump) {
        const kvloft_index_options options = {sizeof options, block_tokens, 0, nullptr,
                                              dump.data(),    dump.size(),  0, 0};
        OK(kvloft_index_open(&options, &handle));
    }

    Input &in_;
    std::set<uint64_t> held_[workers];
};

}  // namespace calls
