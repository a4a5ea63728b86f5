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

    size_t n_prompt() const { return n_prompt_; }
    size_t n_held() const { return n_held_; }
    Span<const llama_token> tokens(size_t begin, size_t end) const { return {&tokens_[begin], end - begin}; }

    // NULL while the sequence is published.
    const char *stopped() const { return stopped_; }
    void stop(const char *why) {
        if (!stopped_) stopped_ = why;
    }

    // A cut that is closed by a shift looks just like a trim, so any change from outside is the end.
    void check_ends(const Memory &memory) {
        if (!memory.spans(seq, 0, n_held_)) stop("it was shifted, cut or decoded without the cache");
    }

    void begin_batch(const Memory &memory) {
        check_ends(memory);
        n_batched_ = n_held_;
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
    void end_batch(const Memory &memory) {
        if (stopped_) return;
        const bool was_in_prompt = n_held_ < n_prompt_;
        n_held_ = std::clamp(memory.end(seq), n_held_, n_batched_);
        check_ends(memory);
        if (was_in_prompt) renew_witness(memory);
    }

    void restored(const Memory &memory, size_t n_tokens) {
        n_held_ = n_published = n_tokens;
        take_witness(memory);
    }

    // The checks that cost too much to make for every token.
    bool audit(const Memory &memory) {
        if (!stopped_ && !memory.is_gapless(seq, n_held_)) stop("it was cut or shifted in the middle");
        renew_witness(memory);
        return !stopped_;
    }

    void trim(const Memory &memory, size_t n_tokens) {
        check_ends(memory);
        const bool loses_witness = n_tokens < n_witnessed_;
        if (loses_witness) renew_witness(memory);
        memory.trim(seq, n_tokens);
        if (n_tokens >= n_held_) return;
        n_held_ = n_tokens;
        n_prompt_ = std::min(n_prompt_, n_tokens);
        n_published = std::min(n_published, n_tokens);
        if (loses_witness) take_witness(memory);
    }

private:
    void take_witness(const Memory &memory) {
        n_witnessed_ = memory.is_unified() && !stopped_ ? n_held_ : 0;
        if (n_witnessed_) witness_ = memory.digest_token(seq, n_witnessed_ - 1);
    }

    void renew_witness(const Memory &memory) {
        if (n_witnessed_ && bytes_of(memory.digest_token(seq, n_witnessed_ - 1)) != bytes_of(witness_))
            stop("its state was replaced");
        if (n_witnessed_ != n_held_) take_witness(memory);
    }

    // The prompt, and whatever was decoded after it.
    std::vector<llama_token> tokens_;
    size_t n_prompt_, n_held_ = 0, n_batched_ = 0;
    // The state of the last of `n_witnessed_` tokens, when it was known to be theirs.
    Digest witness_{};
    size_t n_witnessed_ = 0;
    const char *stopped_ = nullptr;
};

}  // namespace kvloft::llama::detail

#endif  // KVLOFT_LLAMA_REQUEST_HPP
