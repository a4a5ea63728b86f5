// What is known of one sequence. Its state is published only while that agrees with llama.cpp's memory.
#ifndef KVLOFT_LLAMA_REQUEST_HPP
#define KVLOFT_LLAMA_REQUEST_HPP

#include "adapters.hpp"
#include "memory.hpp"

namespace kvloft::llama::detail {

class Request {
public:
    Request(llama_seq_id id, Span<const llama_token> prompt, const Adapters &request_adapters, Scope keys)
        : seq(id),
          adapters(request_adapters),
          scope(std::move(keys)),
          tokens_(prompt.begin(), prompt.end()),
          n_prompt_(prompt.size()) {}

    const llama_seq_id seq;
    const Adapters adapters;
    const Scope scope;
    // The store has what it is to have of this many tokens.
    size_t n_published = 0;
    // How far the prompt is that of an earlier request, if that is further than it could be resumed.
    size_t branch = 0;

    size_t n_prompt() const { return n_prompt_; }
    size_t n_held() const { return n_held_; }
    Span<const llama_token> tokens(size_t begin, size_t end) const { return {&tokens_[begin], end - begin}; }

    // Whether llama.cpp has written a window's ring from end to end, and always over its oldest token.
    bool is_in_order(const Memory &memory) const { return !memory.is_unified() && !has_holes_; }

    // NULL while the sequence is published.
    const char *stopped() const { return stopped_; }
    void stop(const char *why) {
        if (!stopped_) stopped_ = why;
    }

    // A cut that is closed by a shift looks just like a trim, so any change from outside is the end.
    void check_ends(const Memory &memory) {
        if (!memory.has_ends(seq, n_held_)) stop("it was shifted, cut or decoded without the cache");
    }

    void begin_batch(const Memory &memory) {
        check_ends(memory);
        n_batched_ = n_held_;
        n_settled_ = memory.end(seq);
        tokens_.resize(std::max(n_prompt_, n_held_));
    }

    // `position` is NULL where llama.cpp takes the next one.
    void add(llama_token token, const llama_pos *position) {
        if (position && static_cast<size_t>(*position) != n_batched_) stop("a position was not the next");
        // This is how a new request that skipped restore shows, whose scope is not known.
        if (n_batched_ < n_prompt_ && token != tokens_[n_batched_]) stop("a token was not the prompt's");
        if (stopped_) return;
        if (n_batched_++ >= n_prompt_) tokens_.push_back(token);
    }

    // A decode that fails may leave some of its tokens.
    void end_batch(const Memory &memory, bool was_one_ubatch) {
        if (stopped_) return;
        if (memory.window() && !was_one_ubatch) check_window(memory);
        if (memory.end(seq) < n_batched_) note_cut(memory);
        const bool was_in_prompt = n_held_ < n_prompt_;
        n_held_ = std::clamp(memory.end(seq), n_held_, n_batched_);
        check_ends(memory);
        if (was_in_prompt) renew_witness(memory);
    }

    void restored(const Memory &memory, size_t n_tokens) {
        n_held_ = n_settled_ = n_published = n_tokens;
        take_witness(memory);
    }

    // How many tokens a request for `prompt` could go on from. It must compute at least one.
    size_t held_of(const Memory &memory, Span<const llama_token> prompt) const {
        if (stopped_ || !memory.has_ends(seq, n_held_)) return 0;
        const llama_token *end = prompt.begin() + std::min(n_held_, prompt.size() - 1);
        const size_t shared = std::mismatch(prompt.begin(), end, tokens_.begin()).first - prompt.begin();
        return memory.can_go_back(seq, shared) ? shared : 0;
    }

    // Becomes the request for a prompt that begins with all that the sequence holds.
    void go_on(Span<const llama_token> prompt) {
        tokens_.assign(prompt.begin(), prompt.end());
        n_prompt_ = prompt.size();
        branch = 0;
    }

    // It starts again from the first token of its prompt.
    void emptied() { n_held_ = n_settled_ = n_published = n_witnessed_ = 0, has_holes_ = false; }

    // The checks that cost too much to make for every token.
    bool audit(const Memory &memory) {
        if (!stopped_ && !memory.is_gapless(seq, n_held_)) stop("it was cut or shifted in the middle");
        renew_witness(memory);
        return !stopped_;
    }

    // False if the state at that length is gone.
    bool trim(const Memory &memory, size_t n_tokens) {
        check_ends(memory);
        const bool loses_witness = n_tokens < n_witnessed_;
        if (loses_witness) renew_witness(memory);
        const bool is_sure = memory.can_go_back(seq, n_tokens);
        // With n_rs_seq, llama.cpp rolls recurrent state back even to snapshots that it never took.
        const bool may_roll_back = memory.is_recurrent() && n_tokens > n_settled_;
        if (!(is_sure || may_roll_back) || !memory.trim(seq, n_tokens)) return false;
        if (!is_sure) stop("its recurrent state was rolled back"), n_settled_ = SIZE_MAX;
        if (n_tokens >= n_held_) return true;
        note_cut(memory);
        n_held_ = n_tokens;
        n_prompt_ = std::min(n_prompt_, n_tokens);
        n_published = std::min(n_published, n_tokens);
        if (loses_witness) take_witness(memory);
        return true;
    }

private:
    // llama.cpp places all of a batch's ubatches before it computes any. A later one that takes a token's
    // cell also drops the older tokens, and at once, though an earlier ubatch may need them.
    void check_window(const Memory &memory) {
        if (n_held_ > 1 && !is_in_order(memory) && memory.oldest(seq) > memory.window_start(n_held_) + 1)
            stop("a batch of several ubatches may have lost some of its window");
    }

    void note_cut(const Memory &memory) { has_holes_ |= memory.ring_wraps() && memory.oldest(seq) > 0; }

    void take_witness(const Memory &memory) {
        const bool can_see = memory.has_blocks() && !stopped_ && n_held_ > 0;
        const auto seen = can_see ? memory.digest_token(seq, n_held_ - 1) : std::nullopt;
        n_witnessed_ = seen ? n_held_ : 0;
        if (seen) witness_ = *seen;
    }

    void renew_witness(const Memory &memory) {
        const auto seen = n_witnessed_ ? memory.digest_token(seq, n_witnessed_ - 1) : std::nullopt;
        if (seen && *seen != witness_) stop("its state was replaced");
        if (n_witnessed_ != n_held_) take_witness(memory);
    }

    // The prompt, and whatever was decoded after it.
    std::vector<llama_token> tokens_;
    size_t n_prompt_, n_held_ = 0, n_batched_ = 0;
    // The sequence's length before its last batch.
    size_t n_settled_ = SIZE_MAX;
    // The state of the last of `n_witnessed_` tokens, when it was known to be theirs.
    Digest witness_{};
    size_t n_witnessed_ = 0;
    bool has_holes_ = false;
    const char *stopped_ = nullptr;
};

}  // namespace kvloft::llama::detail

#endif  // KVLOFT_LLAMA_REQUEST_HPP
