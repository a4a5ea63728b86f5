// What the store keeps of a context's state, and at which lengths.
#ifndef KVLOFT_LLAMA_LAYOUT_HPP
#define KVLOFT_LLAMA_LAYOUT_HPP

#include <numeric>

#include "request.hpp"

namespace kvloft::llama::detail {

class Layout {
public:
    enum Kind {
        Blocks,
        // The window is stored block by block too, but only for the blocks that lead up to a checkpoint.
        BlocksAndWindow,
        BlocksAndRecurrent,
        // A checkpoint is the whole sequence.
        Whole,
    };
    // The blocks, or the whole checkpoints, are space 0.
    static constexpr uint32_t tail_space = 1;

    // An interval of 0 asks for the default.
    Layout(const Memory &memory, size_t block_tokens, size_t interval)
        : kind(kind_of(memory)),
          block(block_tokens),
          piece(block % Memory::ring_padding ? block : Memory::ring_padding),
          memory_(memory),
          grid_(memory.is_recurrent() && memory.ring_wraps() ? std::lcm(block, memory.ring()) : block),
          interval_(((interval ? interval : default_interval()) + grid_ - 1) / grid_ * grid_) {
        require(interval % block == 0, "checkpoint_interval is no multiple of block_tokens");
        require(kind != BlocksAndWindow || !memory.ring_wraps() || block < memory.ring(),
                "llama.cpp would not keep a whole block's window: lower block_tokens, or set swa_full");
    }

    const Kind kind;
    const size_t block;
    // A block's window is stored as pieces of this many tokens. llama.cpp writes cells in the ring's
    // order, which is the tokens' as long as the ring does not wrap inside a piece.
    const size_t piece;

    // If so, a block whose first tokens have left the ring is stored as one piece: the window at its end.
    bool has_short_window() const { return memory_.window() < block && !memory_.keeps_history(); }

    // A whole checkpoint holds all of the ring, and would not fit a smaller one.
    Identity added_to(Identity identity) const {
        if (kind == Whole && memory_.ring_wraps()) identity.add("ring", memory_.ring());
        return identity;
    }

    CacheOptions cache_options(const Store &store) const {
        auto options = CacheOptions().store(store).block_tokens(block);
        if (kind != Whole) options.space(Space(KVLOFT_SPACE_PAGED));
        if (kind == BlocksAndWindow)
            options.space(Space(KVLOFT_SPACE_WINDOW).window_tokens(memory_.window()));
        else if (kind != Blocks) options.space(Space(KVLOFT_SPACE_RECURRENT));
        return options;
    }

    size_t whole_blocks(size_t n_tokens) const { return n_tokens - n_tokens % block; }

    // The first after this length: at the interval, where prompts branch, or at the prompt's last boundary.
    size_t next_checkpoint(const Request &request, size_t after) const {
        size_t intervals = after / interval_ + 1;
        // Whole checkpoints repeat each other, so at even steps their sum would grow with the square.
        if (kind == Whole && memory_.grows() && intervals > 4)
            while (intervals & (intervals - 1)) intervals++;
        size_t next = intervals * interval_;
        for (size_t at : {request.branch, std::max<size_t>(request.n_prompt(), 1) - 1}) {
            at -= at % (at < memory_.ring() ? block : grid_);
            if (at > after) next = std::min(next, at);
        }
        return next;
    }

    // Whether the sequence's state, as it is now, can serve as the checkpoint of this length.
    bool can_capture(const Request &request, size_t at) const {
        if (!memory_.can_go_back(request.seq, at)) return false;
        if (!memory_.ring_wraps() || memory_.is_unified() || memory_.oldest(request.seq) == 0) return true;
        // A restore must leave the ring in order. It closes any gap, removes the oldest token, and cuts.
        const size_t oldest = memory_.oldest(request.seq), ring = memory_.ring(), end = request.n_held();
        return request.is_in_order(memory_) && end - oldest == ring && oldest < memory_.window_start(at) &&
               at / ring == end / ring;
    }

    // Where a checkpoint's stored window starts. From there, a restore fills the ring just as the prefill
    // did, so that attention sums in the same order. It is 0 with swa_full.
    size_t history_start(size_t checkpoint) const {
        const size_t ring = memory_.ring();
        return std::min((std::max<size_t>(checkpoint / ring, 1) - 1) * ring,
                        memory_.window_start(checkpoint));
    }

    // The length past which the request's next batch would lose state that is to be stored.
    size_t next_stop(const Request &request) const {
        if (kind == Blocks || request.stopped()) return SIZE_MAX;
        const size_t n_held = request.n_held(), checkpoint = next_checkpoint(request, n_held);
        if (!memory_.window()) return checkpoint;
        return std::min(n_held + memory_.n_ubatch(),
                        kind == Whole ? checkpoint : whole_blocks(n_held) + block);
    }

private:
    static Kind kind_of(const Memory &memory) {
        if (!memory.has_blocks()) return Whole;
        return memory.is_recurrent() ? BlocksAndRecurrent : memory.window() ? BlocksAndWindow : Blocks;
    }

    // A window's checkpoint holds up to two turns of the ring.
    size_t default_interval() const {
        return std::max<size_t>(2048, kind == BlocksAndWindow ? 4 * memory_.ring() : 0);
    }

    const Memory &memory_;
    // Checkpoints lie on its multiples. With recurrent state, a ring comes back in order only after whole
    // turns.
    const size_t grid_;
    const size_t interval_;
};

}  // namespace kvloft::llama::detail

#endif  // KVLOFT_LLAMA_LAYOUT_HPP
