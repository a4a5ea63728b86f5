// Calls on sequences. The bytes of any state follow from its salt, its space and the tokens up to its end.
#pragma once

#include "pages.hpp"

namespace calls {

constexpr uint32_t block_tokens = 2;

struct Prompt {
    Numbers tokens;
    uint8_t salt = 0;

    size_t blocks() const { return tokens.size() / block_tokens; }
    uint64_t seed(uint32_t space, size_t block) const {
        return seed_of(tokens, (block + 1) * block_tokens, salt * 2 + space);
    }
};

struct Sequence : Prompt {
    kvloft_sequence *handle = nullptr;
};

// Nearly all are alike, so that prompts share prefixes.
inline Numbers draw_tokens(Input &in, size_t most) {
    Numbers tokens(in.below(most + 1));
    if (const size_t at = in.below(256); at < tokens.size() * 8) tokens[at / 8] = 1 + at % 2;
    return tokens;
}

inline void end(Sequence &sequence) { OK(kvloft_sequence_free(std::exchange(sequence.handle, nullptr))); }

inline void start(Input &in, const kvloft_cache *cache, Sequence &sequence) {
    end(sequence);
    sequence.tokens = draw_tokens(in, 11), sequence.salt = in.below(8) == 7;
    auto scope = in.blank<kvloft_scope>();
    scope.flags = in.number(0u), scope.salt = in.pointer(&sequence.salt), scope.salt_size = 1;
    in.works(kvloft_sequence_new(in.pointer(cache), in.pointer(sequence.tokens.data()),
                                 sequence.tokens.size(), &scope, in.pointer(&sequence.handle)));
}

inline void append(Input &in, Sequence &sequence) {
    const Numbers tokens = draw_tokens(in, 4);
    auto request = in.blank<kvloft_append_request>();
    request.flags = in.number(0u), request.tokens = in.pointer(tokens.data()),
    request.n_tokens = tokens.size();
    if (in.works(kvloft_sequence_append(in.pointer(sequence.handle), in.pointer(&request))))
        sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
}

inline void trim(Input &in, Sequence &sequence) {
    const size_t length = in.number<size_t>(in.below(sequence.tokens.size() + 1));
    if (!in.works(kvloft_sequence_trim(in.pointer(sequence.handle), length),
                  {KVLOFT_ERROR_INVALID, KVLOFT_ERROR_BUSY}))
        return;
    CHECK(length <= sequence.tokens.size());
    sequence.tokens.resize(length);
}

inline void fork(Input &in, const Sequence &sequence, Sequence &into) {
    Sequence made = {sequence, nullptr};
    if (in.works(kvloft_sequence_fork(in.pointer(sequence.handle), in.pointer(&made.handle)),
                 {KVLOFT_ERROR_BUSY}))
        end(into), into = made;
}

inline void advance(Input &in, const Sequence &sequence) {
    auto state = in.blank<kvloft_space_state>();
    if (!in.works(kvloft_sequence_state(in.pointer(sequence.handle), in.number(0u), &state))) return;
    CHECK(state.demoted_tokens <= state.valid_tokens && state.valid_tokens <= sequence.tokens.size());
    const uint32_t way = in.below(32);
    const size_t first = way % 4 ? state.valid_tokens : in.below(state.valid_tokens + 1),
                 rest = sequence.tokens.size() - first;
    auto step = in.blank<kvloft_step>();
    step.kind = in.number<uint32_t>(way == 31 ? KVLOFT_STEP_BEGIN : KVLOFT_STEP_PREFILL + way % 2);
    step.first_token = in.number(first), step.n_tokens = in.number(way < 16 ? rest : in.below(rest + 1));
    step.flags =
        in.number<uint64_t>((way % 3 ? KVLOFT_STEP_CAPTURED : 0) | (way % 7 == 6 ? KVLOFT_STEP_TAINTED : 0));
    in.works(kvloft_sequence_advance(in.pointer(sequence.handle), in.pointer(&step)), {KVLOFT_ERROR_INVALID});
}

// Every page that a sequence holds is out of the engine's hands, and has its block's bytes.
inline void check_pages(Input &in, const Sequence &sequence, uint32_t space, Pages &pages) {
    Numbers held(sequence.blocks());
    size_t count;
    OK(kvloft_sequence_pages(sequence.handle, space, held.data(), held.size(), &count));
    CHECK(count <= held.size());
    for (size_t block = 0; block < count; block++)
        if (held[block] != KVLOFT_NO_PAGE)
            in.check_hit(pages.bytes(held[block]), Pages::page_bytes, Pages::page_bytes,
                         sequence.seed(space, block));
}

// Snapshots or demotes opaque state, and keeps the last export for any sequence to import.
class Exports {
public:
    void save(Input &in, const kvloft_cache *cache, const Sequence &sequence, uint32_t space) {
        const uint64_t seed = in.below(256);
        const Bytes state = seeded(state_bytes, seed);
        auto request = in.blank<kvloft_export_request>();
        auto info = in.blank<kvloft_export_info>();
        request.sequence = in.pointer(sequence.handle), request.space = in.number(space);
        request.action = in.number(in.below(2)), request.encoding = in.number(0u);
        request.first_token = in.number<size_t>(in.coin() ? 0 : in.below(4) * block_tokens);
        request.end_token = in.number<size_t>(request.first_token ? request.first_token + block_tokens : 0);
        request.state = in.pointer(state.data()), request.state_size = state.size();
        if (!in.works(kvloft_export_size(cache, &request, &info),
                      {KVLOFT_ERROR_INVALID, KVLOFT_ERROR_BUSY, KVLOFT_ERROR_UNSUPPORTED}))
            return;
        Bytes made(info.size - in.spoils());
        request.generation = in.number(info.generation), request.buffer = in.pointer(made.data()),
        request.buffer_size = made.size();
        if (in.works(in.await([&](auto op) { return kvloft_export(cache, &request, op); }),
                     {KVLOFT_ERROR_BUSY}))
            export_ = made, seed_ = seed, prompt_ = sequence, end_ = info.end_token;
    }

    void load(Input &in, const kvloft_cache *cache, const Sequence &sequence, uint32_t space) {
        Bytes state(state_bytes + in.spoils());
        auto request = in.blank<kvloft_import_request>();
        request.sequence = in.pointer(sequence.handle), request.space = in.number(space),
        request.action = in.number(in.below(2));
        request.state = in.pointer(state.data()), request.state_size = state.size();
        request.buffer = in.pointer(export_.data()), request.buffer_size = export_.size();
        if (export_.empty() ||
            !in.works(in.await([&](auto op) { return kvloft_import(cache, &request, op); }),
                      {KVLOFT_ERROR_INVALID, KVLOFT_ERROR_BUSY, KVLOFT_ERROR_MISMATCH, KVLOFT_ERROR_STALE}))
            return;
        CHECK(seed_of(sequence.tokens, end_, sequence.salt) == seed_of(prompt_.tokens, end_, prompt_.salt));
        in.check_hit(state.data(), state.size(), state_bytes, seed_);
    }

private:
    static constexpr size_t state_bytes = 300;
    Bytes export_;
    uint64_t seed_ = 0;
    Prompt prompt_;
    size_t end_ = 0;
};

}  // namespace calls
