// A context's KV memory, measured and moved through llama.cpp's public calls. The bytes stay opaque.
#ifndef KVLOFT_LLAMA_MEMORY_HPP
#define KVLOFT_LLAMA_MEMORY_HPP

#include "identity.hpp"

namespace kvloft::llama::detail {

// Consecutive tokens of one sequence, as a batch.
class Run {
public:
    Run(llama_seq_id seq, Span<const llama_token> tokens, size_t first_position, bool wants_logits)
        : seq_(seq),
          tokens_(tokens.begin(), tokens.end()),
          positions_(tokens.size()),
          seq_counts_(tokens.size(), 1),
          seqs_(tokens.size(), &seq_),
          outputs_(tokens.size()) {
        for (auto &position : positions_) position = static_cast<llama_pos>(first_position++);
        outputs_.back() = wants_logits;
    }
    Run(const Run &) = delete;

    llama_batch batch() {
        llama_batch batch = llama_batch_get_one(tokens_.data(), static_cast<int32_t>(tokens_.size()));
        batch.pos = positions_.data();
        batch.n_seq_id = seq_counts_.data();
        batch.seq_id = seqs_.data();
        batch.logits = outputs_.data();
        return batch;
    }

private:
    llama_seq_id seq_;
    std::vector<llama_token> tokens_;
    std::vector<llama_pos> positions_;
    std::vector<int32_t> seq_counts_;
    std::vector<llama_seq_id *> seqs_;
    std::vector<int8_t> outputs_;
};

class Memory {
public:
    // The spare sequence, lent for a scope. Only a unified memory has one.
    class Scratch {
    public:
        explicit Scratch(const Memory &memory) : memory_(memory) {}
        Scratch(const Scratch &) = delete;
        ~Scratch() { memory_.trim(id(), 0); }

        llama_seq_id id() const { return memory_.scratch_; }
        // These share cells, and copy nothing.
        void add(llama_seq_id seq, size_t begin, size_t end) const {
            llama_memory_seq_cp(memory_.memory_, seq, id(), position(begin), position(end));
        }
        void append_to(llama_seq_id seq) const { llama_memory_seq_cp(memory_.memory_, id(), seq, -1, -1); }

    private:
        const Memory &memory_;
    };

    Memory(llama_context *ctx, bool is_unified)
        : ctx_(ctx),
          memory_(llama_get_memory(ctx)),
          n_sequences_(llama_n_seq_max(ctx) - is_unified),
          scratch_(is_unified ? n_sequences_ : -1) {
        require(n_sequences_ > 0, "with kv_unified, kvloft takes the last sequence id: add 1 to n_seq_max");
        require(used_cells() == 0, "the context holds state: make the cache first, or clear the memory");
        probe();
    }

    bool is_unified() const { return scratch_ >= 0; }
    // How many sequence ids are the engine's.
    llama_seq_id n_sequences() const { return n_sequences_; }
    // A digest of what the context really computes for some fixed tokens.
    const Digest &fingerprint() const { return fingerprint_; }

    void require_scratch_free() const {
        require(!is_unified() || end(scratch_) == 0, "the last sequence id is kvloft's, and it holds state");
    }

    // One past the last position.
    size_t end(llama_seq_id seq) const { return llama_memory_seq_pos_max(memory_, seq) + 1; }
    bool spans(llama_seq_id seq, size_t begin, size_t end) const {
        if (this->end(seq) != end) return false;
        return end == 0 || llama_memory_seq_pos_min(memory_, seq) == position(begin);
    }
    void trim(llama_seq_id seq, size_t n_tokens) const {
        llama_memory_seq_rm(memory_, seq, n_tokens ? position(n_tokens) : -1, -1);
    }

    size_t bytes(llama_seq_id seq) const { return llama_state_seq_get_size(ctx_, seq); }
    size_t bytes_for(size_t n_tokens) const { return fixed_bytes_ + n_tokens * token_bytes_; }
    // 0 if no state is of this size.
    size_t tokens_in(size_t bytes) const {
        const size_t n_tokens = (std::max(bytes, fixed_bytes_) - fixed_bytes_) / token_bytes_;
        return bytes_for(n_tokens) == bytes ? n_tokens : 0;
    }
    bool read(llama_seq_id seq, Span<uint8_t> to) const {
        return llama_state_seq_get_data(ctx_, to.data(), to.size(), seq) == to.size();
    }
    // Replaces the sequence.
    bool write(llama_seq_id seq, Span<const uint8_t> from) const {
        return llama_state_seq_set_data(ctx_, from.data(), from.size(), seq) == from.size();
    }

    // Whether a new sequence surely fits. Cells that sequences share are counted for each.
    bool has_room(size_t n_tokens) const {
        return (is_unified() ? used_cells() : 0) + n_tokens <= llama_n_ctx_seq(ctx_);
    }

    // The ends of a sequence say nothing of its middle. A cut shows in its size, and a shift in how many
    // cells lie before some position.
    bool is_gapless(llama_seq_id seq, size_t n_tokens) const {
        if (bytes(seq) != bytes_for(n_tokens)) return false;
        if (!is_unified()) return true;
        const size_t step = n_tokens / 16 + 1;
        const Scratch prefix(*this);
        for (size_t end = step; end < n_tokens; end += step) {
            prefix.add(seq, end - step, end);
            if (bytes(prefix.id()) != bytes_for(end)) return false;
        }
        return true;
    }

    // One token's state depends on all before it, so it tells a sequence from another of the same length.
    Digest digest_token(llama_seq_id seq, size_t at) const {
        const Scratch token(*this);
        token.add(seq, at, at + 1);
        return digest_state(token.id());
    }

    // A copy between separate streams waits for the next decode, and would then overwrite, or take,
    // whatever had been written since. Uses an empty sequence.
    bool finish_copies(llama_seq_id seq) const {
        if (is_unified() || n_sequences_ == 1) return true;
        const bool is_done = decode_fixed_token(seq) == 0;
        trim(seq, 0);
        return is_done;
    }

private:
    static llama_pos position(size_t at) { return static_cast<llama_pos>(at); }

    size_t used_cells() const {
        // A unified memory takes ids past n_seq_max too.
        const size_t n_ids = is_unified() ? llama_max_parallel_sequences() : n_sequences_;
        size_t cells = 0;
        for (llama_seq_id seq = 0; static_cast<size_t>(seq) < n_ids; seq++)
            if (end(seq) > 0) cells += end(seq) - llama_memory_seq_pos_min(memory_, seq);
        return cells;
    }

    Digest digest_state(llama_seq_id seq) const {
        std::vector<uint8_t> state(bytes(seq));
        return digest(state.data(), read(seq, state) ? state.size() : 0);
    }

    int32_t decode_fixed_token(llama_seq_id seq) const {
        const llama_token token = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx_))) / 2;
        return llama_decode(ctx_, Run(seq, {&token, 1}, end(seq), false).batch());
    }

    // One token a batch, so that the result does not depend on n_ubatch.
    void probe() {
        size_t sizes[3] = {};
        int32_t status = 0;
        for (size_t &size : sizes)
            if (status == 0 && (status = decode_fixed_token(0)) == 0) size = bytes(0);
        fingerprint_ = digest_state(0);
        trim(0, 0);
        if (status != 0)
            throw Error(KVLOFT_ERROR_UNSUPPORTED, "a trial llama_decode gave " + std::to_string(status));
        token_bytes_ = sizes[1] - sizes[0];
        fixed_bytes_ = sizes[0] - token_bytes_;
        require(token_bytes_ > 0 && sizes[2] == bytes_for(3),
                "kvloft cannot resume a model whose state does not grow evenly", KVLOFT_ERROR_UNSUPPORTED);
    }

    llama_context *ctx_;
    llama_memory_t memory_;
    llama_seq_id n_sequences_, scratch_;
    size_t fixed_bytes_ = 0, token_bytes_ = 0;
    Digest fingerprint_{};
};

}  // namespace kvloft::llama::detail

#endif  // KVLOFT_LLAMA_MEMORY_HPP
