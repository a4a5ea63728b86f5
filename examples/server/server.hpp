// A server loop on llama.cpp: any thread asks, and one thread batches four slots. docs/server.md walks
// through it.
#ifndef KVLOFT_EXAMPLE_SERVER_HPP
#define KVLOFT_EXAMPLE_SERVER_HPP

#include <kvloft/llama.hpp>

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace example {

using Tokens = std::vector<llama_token>;

struct Reply {
    Tokens tokens;
    // Of the prompt's tokens, how many were not computed.
    size_t reused = 0;
};

// Asked after each batch, on the loop's thread. False ends the request: the client has enough, or is gone.
using WantsMore = std::function<bool(const Reply &)>;

class Server {
public:
    static constexpr llama_seq_id n_slots = 4;

    // The context needs a sequence for each slot, and with kv_unified one more.
    Server(const kvloft::Store &store, llama_context *ctx, const kvloft::llama::Origin &origin)
        : ctx_(ctx), cache_(store, ctx, origin), loop_([this] { run(); }) {}

    // Every call of `complete` must have returned.
    ~Server() {
        tell_loop([&] { is_stopping_ = true; });
        loop_.join();
        llama_batch_free(batch_);
    }

    // For any thread. Blocks until the request ends.
    Reply complete(const std::string &tenant, const Tokens &prompt, WantsMore wants_more) {
        if (prompt.size() >= slot_tokens_) throw std::length_error("the prompt does not fit in a slot");
        for (const llama_token token : prompt)
            if (token < 0 || token >= n_vocab_) throw std::out_of_range("a token is not the model's");
        Job job;
        job.scope.salt(tenant);
        job.tokens = prompt;
        job.wants_more = std::move(wants_more);
        cache_.prefetch(prompt, adapters_, job.scope);

        auto reply = job.done.get_future();
        tell_loop([&] { queue_.push_back(std::move(job)); });
        return reply.get();
    }

private:
    struct Job {
        kvloft::Scope scope;
        // The prompt, and then the reply.
        Tokens tokens;
        WantsMore wants_more;
        Reply reply;
        std::promise<Reply> done;
    };
    struct Slot {
        std::optional<Job> job;
        uint64_t last_used = 0;
        // Where the batch has its logits, or -1.
        int32_t output = -1;
    };

    void tell_loop(const std::function<void()> &change) {
        const std::lock_guard lock(mutex_);
        change();
        changed_.notify_one();
    }

    void run() {
        for (;;) {
            while (auto job = take_job()) start(std::move(*job));
            if (n_busy_ == 0) return;
            step();
        }
    }

    // Waits only while no slot has work.
    std::optional<Job> take_job() {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return n_busy_ > 0 || !queue_.empty() || is_stopping_; });
        if (n_busy_ == n_slots || queue_.empty()) return std::nullopt;
        Job job = std::move(queue_.front());
        queue_.pop_front();
        return job;
    }

    // In the free slot that holds most of the prompt, or else the one that has been idle longest.
    void start(Job job) try {
        llama_seq_id seq = -1;
        std::pair<size_t, uint64_t> best;
        for (llama_seq_id free = 0; free < n_slots; free++) {
            if (slots_[free].job) continue;
            const std::pair rank(cache_.held(free, job.tokens, adapters_, job.scope),
                                 n_started_ - slots_[free].last_used);
            if (seq < 0 || rank > best) seq = free, best = rank;
        }
        job.reply.reused = cache_.resume(seq, job.tokens, adapters_, job.scope);
        slots_[seq] = {std::move(job), ++n_started_};
        n_busy_++;
    } catch (const kvloft::Error &) {
        job.done.set_exception(std::current_exception());
    }

    // Replies go first, so that a long prompt does not hold them up.
    void step() {
        batch_.n_tokens = 0;
        for (const bool is_replying : {true, false})
            for (llama_seq_id seq = 0; seq < n_slots; seq++)
                if (const auto &job = slots_[seq].job; job && job->reply.tokens.empty() != is_replying)
                    add_to_batch(seq);
        const int32_t status = cache_.decode(batch_);
        for (Slot &slot : slots_) {
            if (!slot.job) continue;
            try {
                if (status != 0) throw std::runtime_error("llama_decode gave " + std::to_string(status));
                if (advance(slot)) continue;
                slot.job->done.set_value(std::move(slot.job->reply));
            } catch (...) {
                slot.job->done.set_exception(std::current_exception());
            }
            // The state stays in the slot, for the chat's next turn. There is nothing to release.
            slot.job.reset();
            n_busy_--;
        }
    }

    void add_to_batch(llama_seq_id seq) {
        const Tokens &tokens = slots_[seq].job->tokens;
        const size_t begin = llama_memory_seq_pos_max(llama_get_memory(ctx_), seq) + 1;
        const size_t room = llama_n_ubatch(ctx_) - batch_.n_tokens;
        const size_t end = std::min({tokens.size(), begin + room, cache_.next_stop(seq)});
        for (size_t at = begin; at < end; at++) {
            const int32_t index = batch_.n_tokens++;
            batch_.token[index] = tokens[at];
            batch_.pos[index] = at;
            batch_.n_seq_id[index] = 1;
            batch_.seq_id[index][0] = seq;
            batch_.logits[index] = at + 1 == tokens.size();
        }
        slots_[seq].output = end == tokens.size() ? batch_.n_tokens - 1 : -1;
    }

    // Samples greedily, if the batch reached the slot's last token. False when the request is over.
    bool advance(Slot &slot) {
        Job &job = *slot.job;
        if (slot.output >= 0) {
            const float *logits = llama_get_logits_ith(ctx_, slot.output);
            job.tokens.push_back(std::max_element(logits, logits + n_vocab_) - logits);
            job.reply.tokens.push_back(job.tokens.back());
        }
        return job.wants_more(job.reply) && job.tokens.size() < slot_tokens_;
    }

    llama_context *const ctx_;
    const size_t slot_tokens_ = llama_n_ctx(ctx_) / n_slots;
    const llama_token n_vocab_ = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx_)));
    const kvloft::llama::Adapters adapters_ = kvloft::llama::Adapters::none();

    // These are the loop's, but for `prefetch`.
    kvloft::llama::PromptCache cache_;
    llama_batch batch_ = llama_batch_init(llama_n_ubatch(ctx_), 0, 1);
    Slot slots_[n_slots];
    llama_seq_id n_busy_ = 0;
    uint64_t n_started_ = 0;

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<Job> queue_;
    bool is_stopping_ = false;
    std::thread loop_;
};

}  // namespace example

#endif  // KVLOFT_EXAMPLE_SERVER_HPP
