// What an engine calls: restore a prompt's prefix, then decode through the cache so that it is published.
#ifndef KVLOFT_LLAMA_PROMPT_CACHE_HPP
#define KVLOFT_LLAMA_PROMPT_CACHE_HPP

#include <optional>

#include "publisher.hpp"
#include "restorer.hpp"

namespace kvloft::llama {

struct Options {
    // The default is the least multiple of n_ubatch that is at least 256.
    uint32_t block_tokens = 0;
    // Tokens between checkpoints, a multiple of block_tokens. The default is about 2,048, and more for a
    // long window.
    uint32_t checkpoint_interval = 0;
    // For each call to the store.
    Timeout timeout;
    // Puts what the context really computes into the identity, so that a wrong Origin cannot mislabel
    // state. Turn it off to share state between devices that round differently.
    bool fingerprint = true;
};

// One for each context, and but for `prefetch` used as the context is: by one thread at a time. A misuse
// throws Error before anything changes. A fault in the store never throws: it gives a shorter match, and is
// counted.
class PromptCache {
public:
    // The context must be empty. The cache decodes a few tokens to measure it, and from then on sets its
    // adapters and causal attention. With kv_unified it takes the last sequence id.
    PromptCache(const Store &store, llama_context *ctx, const Origin &origin, const Options &options = {})
        : ctx_(resumable(ctx, origin)),
          applied_(ctx),
          memory_(ctx, origin.context),
          layout_(memory_, options.block_tokens ? options.block_tokens : default_block(),
                  options.checkpoint_interval),
          storage_(store, identity_for(store, origin, options), layout_, options.timeout),
          requests_(memory_.n_sequences()) {}
    PromptCache(const PromptCache &) = delete;

    // Starts a request: empties `seq`, and loads the longest stored prefix of `prompt`. Gives its length,
    // which is less than the prompt's. Like a decode, it may end the life of the last logits.
    size_t restore(llama_seq_id seq, Span<const llama_token> prompt, const Adapters &adapters,
                   const Scope &scope = {}) {
        auto &request = slot(seq);
        detail::require(!prompt.empty(), "the prompt is empty");
        Scope full_scope = adapters.added_to(scope);
        const Sequence keys = storage_.cache.sequence(prompt, full_scope);
        admit(adapters);
        request.emplace(seq, prompt, adapters, std::move(full_scope));
        memory_.trim(seq, 0);
        if (is_causal_) {
            // A restore may decode, and the last request's LoRAs may have been freed.
            applied_.apply(adapters);
            detail::Restorer(memory_, layout_, storage_, *request, keys).run();
        }
        return request->n_held();
    }

    // As `restore`, but keeps what `seq` holds of the prompt from its last request, unless the store has
    // more. So a chat's next turn in the same slot loads nothing, and computes only its new tokens.
    size_t resume(llama_seq_id seq, Span<const llama_token> prompt, const Adapters &adapters,
                  const Scope &scope = {}) {
        if (const size_t n_tokens = held(seq, prompt, adapters, scope)) {
            detail::Request &request = *slot(seq);
            const Sequence keys = storage_.cache.sequence(prompt, request.scope);
            admit(adapters);
            if (request.audit(memory_) && request.trim(memory_, n_tokens)) {
                request.go_on(prompt);
                if (detail::Restorer(memory_, layout_, storage_, request, keys).keep()) return n_tokens;
            }
        }
        return restore(seq, prompt, adapters, scope);
    }

    // How much of the prompt `resume` could keep, for choosing a slot. It asks no store, and changes nothing.
    size_t held(llama_seq_id seq, Span<const llama_token> prompt, const Adapters &adapters,
                const Scope &scope = {}) {
        const auto &request = slot(seq);
        const bool is_alike =
            request && request->adapters == adapters && request->scope == adapters.added_to(scope);
        return is_alike && is_causal_ && !prompt.empty() ? request->held_of(memory_, prompt) : 0;
    }

    // Brings the prompt's state into the store's fastest tier, so that a restore waits for no disk or server.
    // It touches no context, so any thread may call it at any time. A fault is left for the restore to count.
    void prefetch(Span<const llama_token> prompt, const Adapters &adapters, const Scope &scope = {}) const {
        const Sequence keys = storage_.cache.sequence(prompt, adapters.added_to(scope));
        try {
            const kvloft_match_result stored = storage_.cache.match(keys, storage_.timeout);
            if (stored.tier_tokens[0] == stored.n_tokens) return;
            const auto pull = [&](size_t known_tokens, size_t max_tokens) {
                Lease lease = storage_.cache.acquire(
                    keys, MatchOptions{0, known_tokens, max_tokens, {}, storage_.timeout});
                for (size_t part = 0; part < lease.parts(); part++) lease.borrow(part, storage_.timeout);
                return lease;
            };
            const Lease lease = pull(0, prompt.size());
            if (!lease || layout_.kind != detail::Layout::BlocksAndWindow) return;
            // A restore also takes the windows before the last.
            const size_t first = lease.parts_of(detail::Layout::tail_space).first_block * layout_.block;
            for (size_t end = layout_.whole_blocks(layout_.history_start(lease.tokens())); end < first;) {
                end += lease.tokens() - first;
                if (pull(end, end).tokens() != end) return;
            }
        } catch (const Error &) {
        }
    }

    // Starts a request that is neither restored nor published, and leaves what `seq` holds, such as a copy
    // of another sequence.
    void bypass(llama_seq_id seq, const Adapters &adapters) {
        auto &request = slot(seq);
        admit(adapters);
        request.emplace(seq, Span<const llama_token>(), adapters, Scope());
        request->stop("it bypasses the cache");
    }

    // Decodes the rest of the prompt, with logits for its last token. Gives llama_decode's status, and
    // after a failure goes on from where the sequence ends.
    int32_t prefill(llama_seq_id seq) {
        auto &request = slot(seq);
        detail::require(request.has_value(), "prefill needs a restore first");
        detail::require(is_causal_, "prefill needs causal attention");
        request->check_ends(memory_);
        const size_t step = llama_n_batch(ctx_) / llama_n_ubatch(ctx_) * llama_n_ubatch(ctx_);
        const size_t n_prompt = request->n_prompt();
        do {
            if (const char *why = request->stopped())
                throw Error(KVLOFT_ERROR_INVALID, std::string("cannot prefill the sequence: ") + why);
            const size_t begin = request->n_held();
            detail::require(begin < n_prompt, "the prompt has been decoded already");
            const size_t end = std::min({begin + step, n_prompt, layout_.next_stop(*request)});
            detail::Run run(seq, request->tokens(begin, end), begin, end == n_prompt);
            if (const int32_t status = decode(run.batch())) return status;
        } while (request->n_held() < n_prompt);
        return 0;
    }

    // For an engine that builds its own batches: the length at which the sequence's next batch should end
    // at the latest, or SIZE_MAX. A batch that runs past it may leave state unpublished.
    size_t next_stop(llama_seq_id seq) {
        const auto &request = slot(seq);
        return request ? layout_.next_stop(*request) : SIZE_MAX;
    }

    // In place of llama_decode. Applies the adapters of the batch's requests, which must be the same for
    // all, and publishes what it completes. With recurrent layers, an abort empties the batch's sequences.
    int32_t decode(const llama_batch &batch) {
        memory_.require_scratch_free();
        const std::vector<detail::Request *> requests = requests_in(batch);
        if (!requests.empty()) {
            applied_.apply(requests[0]->adapters);
            llama_set_causal_attn(ctx_, is_causal_);
        }
        for (detail::Request *request : requests) {
            request->begin_batch(memory_);
            if (!is_causal_) request->stop("it was decoded without causal attention");
            if (batch.embd || !batch.token) request->stop("it holds embeddings");
        }
        std::set<llama_seq_id> sequences;
        each_token(batch, [&](int32_t index, llama_seq_id seq, bool is_first) {
            sequences.insert(seq);
            auto &request = requests_[seq];
            if (!request) return;
            // A token of several sequences attends to the first of them only.
            if (!is_first) request->stop("it shares a token with another");
            if (batch.token) request->add(batch.token[index], batch.pos ? batch.pos + index : nullptr);
        });
        const int32_t status = llama_decode(ctx_, batch);
        if (memory_.is_recurrent() && (status > 1 || status < -1)) return drop_half_done(sequences), status;
        for (detail::Request *request : requests) {
            const size_t n_before = request->n_held();
            request->end_batch(memory_, memory_.is_one_ubatch(batch.n_tokens, sequences.size()));
            detail::Publisher(memory_, layout_, storage_, *request).run(n_before);
        }
        return status;
    }

    // In place of llama_memory_seq_rm(memory, seq, n_tokens, -1), after which the sequence would not be
    // published any more. Keeping no tokens ends the request. Throws KVLOFT_ERROR_UNSUPPORTED, and trims
    // nothing, if the window or the recurrent state of that length is gone: `restore` goes back further.
    void trim(llama_seq_id seq, size_t n_tokens) {
        auto &request = slot(seq);
        memory_.require_scratch_free();
        if (n_tokens == 0) request.reset();
        n_tokens = std::min(n_tokens, memory_.end(seq));
        const bool is_done = request ? request->trim(memory_, n_tokens)
                                     : memory_.can_go_back(seq, n_tokens) && memory_.trim(seq, n_tokens);
        if (is_done) return;
        throw Error(KVLOFT_ERROR_UNSUPPORTED, std::string("cannot trim: the ") +
                                                  (memory_.is_recurrent() ? "recurrent state" : "window") +
                                                  " at " + std::to_string(n_tokens) +
                                                  " tokens is gone; restore the shorter prompt instead");
    }

    // In place of llama_set_causal_attn. While it is off, nothing is restored or published.
    void set_causal_attn(bool is_causal) { llama_set_causal_attn(ctx_, is_causal_ = is_causal); }

    // NULL if the sequence is published.
    const char *why_unpublished(llama_seq_id seq) {
        const auto &request = slot(seq);
        return request ? request->stopped() : "it has had no restore";
    }
    const Counters &counters() const noexcept { return storage_.counters; }
    size_t block_tokens() const noexcept { return layout_.block; }
    // For Store::purge_identity.
    IdentityDigest identity() const { return storage_.cache.identity(); }

private:
    static llama_context *resumable(llama_context *ctx, const Origin &origin) {
        detail::require(ctx, "the context is NULL");
        detail::require_resumable(ctx, origin);
        detail::require_own_params(ctx, origin.context);
        llama_set_causal_attn(ctx, true);
        return ctx;
    }

    size_t default_block() const { return (255 / llama_n_ubatch(ctx_) + 1) * llama_n_ubatch(ctx_); }

    Identity identity_for(const Store &store, const Origin &origin, const Options &options) const {
        Identity identity = detail::identity_of(store, ctx_, origin);
        if (options.fingerprint) identity.add("fingerprint", memory_.fingerprint());
        return identity;
    }

    // llama.cpp cannot undo a ubatch that stopped halfway, and reports its recurrent state as complete. It
    // may also have been moving that of other sequences.
    void drop_half_done(const std::set<llama_seq_id> &sequences) {
        for (const llama_seq_id seq : sequences) {
            memory_.trim(seq, 0);
            if (requests_[seq]) requests_[seq]->emptied();
        }
        for (auto &request : requests_)
            if (request && request->n_held() > 0) request->stop("a decode beside it stopped halfway");
    }

    std::optional<detail::Request> &slot(llama_seq_id seq) {
        if (seq >= 0 && seq < memory_.n_sequences()) return requests_[seq];
        throw Error(KVLOFT_ERROR_INVALID,
                    "the sequence id is " + std::to_string(seq) + ", and must be 0 to " +
                        std::to_string(memory_.n_sequences() - 1) +
                        (memory_.has_blocks() ? "; kvloft takes the last of n_seq_max" : ""));
    }

    void admit(const Adapters &adapters) {
        memory_.require_scratch_free();
        adapters.require_fit(llama_get_model(ctx_));
        has_seen_adapters_ |= !adapters.empty();
    }

    // With llama.cpp's defaults for the arrays that a batch leaves out.
    template <class Visit>
    static void each_token(const llama_batch &batch, Visit visit) {
        for (int32_t index = 0; index < batch.n_tokens; index++) {
            const int32_t n_ids = batch.n_seq_id && batch.seq_id ? batch.n_seq_id[index] : 1;
            for (int32_t id = 0; id < n_ids; id++)
                visit(index, batch.seq_id ? batch.seq_id[index][id] : 0, id == 0);
        }
    }

    std::vector<detail::Request *> requests_in(const llama_batch &batch) {
        std::vector<detail::Request *> requests;
        std::vector<bool> seen(requests_.size());
        each_token(batch, [&](int32_t, llama_seq_id seq, bool) {
            auto &request = slot(seq);
            if (seen[seq]) return;
            seen[seq] = true;
            // The engine emptied the sequence, so this is another request.
            if (request && request->n_held() > 0 && memory_.end(seq) == 0) request.reset();
            detail::require(request || !has_seen_adapters_,
                            "a sequence's adapters are not known: start it with restore or bypass");
            if (!request) return;
            requests.push_back(&*request);
            detail::require(request->adapters == requests[0]->adapters,
                            "the batch mixes requests with different adapters");
        });
        return requests;
    }

    llama_context *ctx_;
    detail::AppliedAdapters applied_;
    detail::Memory memory_;
    detail::Layout layout_;
    detail::Storage storage_;
    std::vector<std::optional<detail::Request>> requests_;
    bool is_causal_ = true;
    bool has_seen_adapters_ = false;
};

}  // namespace kvloft::llama

#endif  // KVLOFT_LLAMA_PROMPT_CACHE_HPP
