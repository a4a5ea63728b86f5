// A context's KV memory, measured and moved through llama.cpp's public calls. The bytes stay opaque.
//
// A sequence's state has two parts. Its *cells* hold each token's full attention. Its *tail*, which
// llama.cpp calls partial state, is the sliding window and the recurrent state, and serves only its end.
#ifndef KVLOFT_LLAMA_MEMORY_HPP
#define KVLOFT_LLAMA_MEMORY_HPP

#include <optional>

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

enum class Part : llama_state_seq_flags { All = 0, Tail = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY };

// How some state grows, from one token on.
struct Size {
    size_t fixed = 0, per_token = 0;

    size_t of(size_t n_tokens) const { return fixed + n_tokens * per_token; }
    // 0 if no state is of this size.
    size_t tokens_in(size_t bytes) const {
        const size_t n_tokens = per_token ? (std::max(bytes, fixed) - fixed) / per_token : 0;
        return of(n_tokens) == bytes ? n_tokens : 0;
    }
};

class Memory {
public:
    // The spare sequence, lent for a scope.
    class Scratch {
    public:
        explicit Scratch(const Memory &memory) : memory_(memory) {}
        Scratch(const Scratch &) = delete;
        ~Scratch() { memory_.trim(id(), 0); }

        llama_seq_id id() const { return memory_.scratch_; }
        // These share cells, and copy nothing. Recurrent state goes along whatever the range.
        void add(llama_seq_id seq, size_t begin, size_t end) const {
            llama_memory_seq_cp(memory_.memory_, seq, id(), position(begin), position(end));
        }
        void append_to(llama_seq_id seq) const { llama_memory_seq_cp(memory_.memory_, id(), seq, -1, -1); }

        // Whether it is a block of just these positions. With a tail, llama.cpp tells only the tail's.
        bool is_block(size_t begin, size_t end) const {
            if (!memory_.has_tail()) return memory_.spans(id(), begin, end);
            memory_.remove(id(), 0, begin);
            memory_.trim(id(), end);
            return memory_.bytes(id()) == memory_.block_bytes(end - begin);
        }

    private:
        const Memory &memory_;
    };

    Memory(llama_context *ctx, const llama_context_params &params)
        : ctx_(ctx),
          memory_(llama_get_memory(ctx)),
          is_unified_(params.kv_unified),
          keeps_history_(params.swa_full),
          is_recurrent_(llama_model_is_recurrent(model()) || llama_model_is_hybrid(model())),
          n_sequences_(llama_n_seq_max(ctx) - can_cut_blocks()),
          scratch_(can_cut_blocks() ? n_sequences_ : -1) {
        require(n_sequences_ > 0, "with kv_unified, kvloft takes the last sequence id: add 1 to n_seq_max");
        require(used_cells() == 0, "the context holds state: make the cache first, or clear the memory");
        probe();
    }

    // Whether state moves in blocks, through the spare sequence. Otherwise it moves whole.
    bool has_blocks() const { return scratch_ >= 0; }
    bool is_recurrent() const { return is_recurrent_; }
    bool grows() const { return cells_.per_token > 0; }
    // In tokens, or 0.
    size_t window() const { return window_; }
    bool has_tail() const { return is_recurrent_ || window_; }
    // Whether the engine may count on the window's layers for all of a sequence, as swa_full says.
    bool keeps_history() const { return keeps_history_; }
    // llama.cpp writes a window's tokens round a ring of this many cells, a multiple of `ring_padding`. It
    // does not tell the number, so this is how it works it out.
    static constexpr size_t ring_padding = 256;
    size_t ring() const {
        const size_t cells = window_ * (is_unified_ ? llama_n_seq_max(ctx_) : 1) + n_ubatch();
        return keeps_history_ ? capacity() : std::min<size_t>(capacity(), GGML_PAD(cells, ring_padding));
    }
    bool ring_wraps() const { return window_ && ring() < capacity(); }
    // The first token that the window needs in order to go on from `n_tokens`.
    size_t window_start(size_t n_tokens) const { return n_tokens - std::min(n_tokens, window_ - 1); }
    // The first token that the sequence's window has.
    size_t oldest(llama_seq_id seq) const {
        return is_recurrent_ ? end(seq) - tail_.tokens_in(bytes(seq, Part::Tail)) : begin(seq);
    }
    bool is_unified() const { return is_unified_; }
    size_t n_ubatch() const { return llama_n_ubatch(ctx_); }
    // Whether llama.cpp surely takes a batch in one piece.
    bool is_one_ubatch(size_t n_tokens, size_t n_sequences) const {
        return n_tokens <= n_ubatch() && (n_sequences == 1 || (is_unified_ && !is_recurrent_));
    }
    // How many sequence ids are the engine's.
    llama_seq_id n_sequences() const { return n_sequences_; }
    // A digest of what the context really computes for some fixed tokens.
    const Digest &fingerprint() const { return fingerprint_; }

    void require_scratch_free() const {
        require(!has_blocks() || end(scratch_) == 0, "the last sequence id is kvloft's, and it holds state");
    }

    // The first position, and one past the last. With a tail, they are the tail's.
    size_t begin(llama_seq_id seq) const { return std::max(llama_memory_seq_pos_min(memory_, seq), 0); }
    size_t end(llama_seq_id seq) const { return llama_memory_seq_pos_max(memory_, seq) + 1; }
    bool spans(llama_seq_id seq, size_t begin, size_t end) const {
        return this->end(seq) == end && this->begin(seq) == begin;
    }
    bool has_ends(llama_seq_id seq, size_t n_tokens) const {
        return has_tail() ? end(seq) == n_tokens : spans(seq, 0, n_tokens);
    }

    // Whether a trim would leave all that this length needs. llama.cpp trims to a window that is gone.
    bool can_go_back(llama_seq_id seq, size_t n_tokens) const {
        if (n_tokens == 0 || n_tokens == end(seq)) return true;
        if (is_recurrent_ || n_tokens > end(seq)) return false;
        return !window_ || begin(seq) <= window_start(n_tokens);
    }
    bool trim(llama_seq_id seq, size_t n_tokens) const {
        return llama_memory_seq_rm(memory_, seq, n_tokens ? position(n_tokens) : -1, -1);
    }

    // Leaves only the cells. No call removes a tail, but loading one replaces it.
    bool drop_tail(llama_seq_id seq) const {
        if (!has_tail()) return true;
        write(seq, blank_tail_, Part::Tail);
        trim(seq, capacity());
        return bytes(seq, Part::Tail) == no_tail_bytes_;
    }

    // After loading a whole sequence, llama.cpp would write at the ring's start and not over its oldest
    // token. Removing that token points it there, and the cells must be out of the way meanwhile.
    bool aim_at_oldest(llama_seq_id seq) const {
        if (!ring_wraps() || is_recurrent_ || begin(seq) % ring() == 0) return true;
        const size_t oldest = begin(seq);
        const auto tail = state(seq, Part::Tail);
        if (!drop_tail(seq)) return false;
        const auto cells = state(seq, Part::All);
        trim(seq, 0);
        if (!write(seq, tail, Part::Tail)) return false;
        remove(seq, oldest, oldest + 1);
        return write(seq, cells);
    }

    size_t bytes(llama_seq_id seq, Part part = Part::All) const {
        return llama_state_seq_get_size_ext(ctx_, seq, flags(part));
    }
    size_t block_bytes(size_t n_tokens) const { return cells_.of(n_tokens) + no_tail_bytes_; }
    size_t tail_bytes(size_t n_tokens) const { return tail_.of(n_tokens); }
    // The length of a whole sequence of this size whose window has all its tokens, or 0.
    size_t tokens_in(size_t bytes) const {
        return Size{cells_.fixed + tail_.fixed, cells_.per_token + tail_.per_token}.tokens_in(bytes);
    }
    bool read(llama_seq_id seq, Span<uint8_t> to, Part part = Part::All) const {
        return llama_state_seq_get_data_ext(ctx_, to.data(), to.size(), seq, flags(part)) == to.size();
    }
    // Replaces that part of the sequence.
    bool write(llama_seq_id seq, Span<const uint8_t> from, Part part = Part::All) const {
        return llama_state_seq_set_data_ext(ctx_, from.data(), from.size(), seq, flags(part)) == from.size();
    }

    bool is_alone(llama_seq_id seq) const { return !is_unified_ || used_cells(seq) == 0; }
    // Whether this many cells surely fit in the sequence. Cells that others share are counted for each.
    bool has_room(llama_seq_id seq, size_t n_tokens) const {
        return !grows() || (is_unified_ ? used_cells(seq) : 0) + n_tokens <= capacity();
    }

    bool has_cells(llama_seq_id seq, size_t n_tokens) const { return cell_bytes(seq) == cells_.of(n_tokens); }

    // The ends of a sequence say nothing of its middle. A cut shows in its size, and a shift in how many
    // cells lie before some position.
    bool is_gapless(llama_seq_id seq, size_t n_tokens) const {
        if (!has_cells(seq, n_tokens)) return false;
        if (!has_blocks()) return true;
        const size_t step = n_tokens / 16 + 1;
        const Scratch prefix(*this);
        for (size_t end = step; end < n_tokens; end += step) {
            prefix.add(seq, end - step, end);
            if (!has_cells(prefix.id(), end)) return false;
        }
        return true;
    }

    // One token's state depends on all before it, so it tells a sequence from another of the same length.
    std::optional<Digest> digest_token(llama_seq_id seq, size_t at) const {
        const Scratch token(*this);
        token.add(seq, at, at + 1);
        if (!drop_tail(token.id())) return std::nullopt;
        return digest_state(token.id());
    }

    // A copy between separate streams waits for the next decode, and would then overwrite, or take,
    // whatever had been written since. Uses an empty sequence.
    bool finish_copies(llama_seq_id seq) const {
        if (is_unified_ || n_sequences_ == 1 || llama_model_is_recurrent(model())) return true;
        const bool is_done = decode_fixed_token(seq, 0) == 0;
        trim(seq, 0);
        return is_done;
    }

private:
    static llama_pos position(size_t at) { return static_cast<llama_pos>(at); }
    static llama_state_seq_flags flags(Part part) { return static_cast<llama_state_seq_flags>(part); }

    const llama_model *model() const { return llama_get_model(ctx_); }
    size_t capacity() const { return llama_n_ctx_seq(ctx_); }

    void remove(llama_seq_id seq, size_t begin, size_t end) const {
        llama_memory_seq_rm(memory_, seq, position(begin), position(end));
    }

    // A recurrent model has no cells, and no call parts a hybrid's window from its recurrent state.
    bool can_cut_blocks() const {
        const bool has_both_tails = is_recurrent_ && llama_model_n_swa(model()) > 0;
        return is_unified_ && !llama_model_is_recurrent(model()) && !has_both_tails;
    }

    size_t cell_bytes(llama_seq_id seq) const {
        return bytes(seq) - (has_tail() ? bytes(seq, Part::Tail) : 0);
    }

    size_t used_cells(llama_seq_id except = -1) const {
        // A unified memory takes ids past n_seq_max too.
        const size_t n_ids = is_unified_ ? llama_max_parallel_sequences() : n_sequences_;
        size_t cells = 0;
        for (llama_seq_id seq = 0; static_cast<size_t>(seq) < n_ids; seq++)
            if (seq != except && end(seq) > 0) cells += end(seq) - (has_tail() ? 0 : begin(seq));
        return cells;
    }

    std::vector<uint8_t> state(llama_seq_id seq, Part part) const {
        std::vector<uint8_t> state(bytes(seq, part));
        if (!read(seq, state, part)) state.clear();
        return state;
    }

    Digest digest_state(llama_seq_id seq) const {
        const auto bytes = state(seq, Part::All);
        return digest(bytes.data(), bytes.size());
    }

    int32_t decode_fixed_token(llama_seq_id seq, size_t at) const {
        const llama_token token = llama_vocab_n_tokens(llama_model_get_vocab(model())) / 2;
        return llama_decode(ctx_, Run(seq, {&token, 1}, at, false).batch());
    }

    void try_token(size_t at) const {
        const int32_t status = decode_fixed_token(0, at);
        if (status == 0) return;
        trim(0, 0);
        throw Error(KVLOFT_ERROR_UNSUPPORTED, "a trial llama_decode gave " + std::to_string(status));
    }

    static Size fit(const size_t (&sizes)[3]) {
        const Size size{2 * sizes[0] - sizes[1], sizes[1] - sizes[0]};
        require(sizes[2] == size.of(3), "kvloft cannot resume a model whose state does not grow evenly",
                KVLOFT_ERROR_UNSUPPORTED);
        return size;
    }

    // One token a batch, so that the result does not depend on n_ubatch.
    void probe() {
        size_t all[3], tail[3];
        for (size_t at = 0; at < 3; at++) try_token(at), all[at] = bytes(0), tail[at] = bytes(0, Part::Tail);
        fingerprint_ = digest_state(0);
        trim(0, 0);
        // Some models name a window that llama.cpp does not use. Their partial state is then all of it.
        if (tail[0] < all[0] && tail[0] < tail[1]) window_ = std::max(llama_model_n_swa(model()), 0);
        cells_ = fit(all);
        require(has_tail() || grows(), "kvloft cannot resume a model whose state does not grow",
                KVLOFT_ERROR_UNSUPPORTED);
        if (!has_tail()) return;
        tail_ = fit(tail);
        cells_ = {cells_.fixed - tail_.fixed, cells_.per_token - tail_.per_token};
        no_tail_bytes_ = bytes(0, Part::Tail);
        // llama.cpp skips an empty window, so the blank one has a token, at a position that no block has.
        if (window_ && !is_recurrent_) try_token(capacity());
        blank_tail_ = state(0, Part::Tail);
        trim(0, 0);
    }

    llama_context *ctx_;
    llama_memory_t memory_;
    bool is_unified_, keeps_history_, is_recurrent_;
    llama_seq_id n_sequences_, scratch_;
    size_t window_ = 0, no_tail_bytes_ = 0;
    Size cells_, tail_;
    std::vector<uint8_t> blank_tail_;
    Digest fingerprint_{};
};

}  // namespace kvloft::llama::detail

#endif  // KVLOFT_LLAMA_MEMORY_HPP
