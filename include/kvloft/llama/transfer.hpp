// Moves state between a context and the store: blocks if the memory is unified, and otherwise checkpoints.
// A fault in the store is counted, and costs only the state that it touches.
#ifndef KVLOFT_LLAMA_TRANSFER_HPP
#define KVLOFT_LLAMA_TRANSFER_HPP

#include "request.hpp"

namespace kvloft::llama {

struct Counters {
    uint64_t tokens_restored = 0;
    // Blocks and checkpoints.
    uint64_t objects_published = 0;
    uint64_t objects_rejected = 0;
    // Damage, a lack of room, and errors from the store.
    uint64_t faults = 0;
    std::string last_fault;
};

namespace detail {

class Transfer {
public:
    Transfer(const Memory &memory, Cache cache, size_t block_tokens, Timeout timeout)
        : memory_(memory), cache_(std::move(cache)), block_tokens_(block_tokens), timeout_(timeout) {}

    const Cache &cache() const { return cache_; }
    size_t block_tokens() const { return block_tokens_; }
    const Counters &counters() const { return counters_; }

    // Where a request's checkpoint lies: the last block boundary before its prompt's last token.
    size_t checkpoint_of(const Request &request) const {
        return memory_.is_unified() ? 0 : whole_blocks(std::max<size_t>(request.n_prompt(), 1) - 1);
    }

    // Fills an empty sequence, and gives its length.
    size_t restore(llama_seq_id seq, const Sequence &keys) {
        try {
            memory_.is_unified() ? restore_blocks(seq, keys) : restore_checkpoint(seq, keys);
        } catch (const Error &error) {
            if (!memory_.is_unified()) memory_.trim(seq, 0);
            fault(error.what());
        }
        counters_.tokens_restored += memory_.end(seq);
        return memory_.end(seq);
    }

    // Publishes what the request has gained since it held `n_before` tokens.
    void publish(Request &request, size_t n_before) {
        const size_t end = memory_.is_unified() ? whole_blocks(request.n_held()) : checkpoint_of(request);
        if (end <= n_before || end > request.n_held() || !request.audit(memory_)) return;
        try {
            const Sequence keys = cache_.sequence(request.tokens(0, end), request.scope);
            if (!memory_.is_unified()) return put(request.seq, keys, end / block_tokens_ - 1);
            for (size_t block = request.n_published / block_tokens_; block < end / block_tokens_; block++) {
                const Memory::Scratch scratch(memory_);
                scratch.add(request.seq, block * block_tokens_, (block + 1) * block_tokens_);
                if (memory_.bytes(scratch.id()) != memory_.bytes_for(block_tokens_))
                    return request.stop("it was shifted in the middle");
                put(scratch.id(), keys, block);
                request.n_published = (block + 1) * block_tokens_;
            }
        } catch (const Error &error) {
            fault(error.what());
        }
    }

private:
    size_t whole_blocks(size_t n_tokens) const { return n_tokens - n_tokens % block_tokens_; }

    void fault(const char *what) {
        counters_.faults++;
        counters_.last_fault = what;
    }

    // llama.cpp empties the sequence that it loads into, so each block comes in through the spare one.
    void restore_blocks(llama_seq_id seq, const Sequence &keys) {
        const Lease lease = cache_.acquire(keys, timeout_);
        for (size_t part = 0; part < lease.parts(); part++) {
            const Memory::Scratch scratch(memory_);
            const size_t begin = part * block_tokens_;
            if (!import_part(lease, part, scratch.id(), begin, begin + block_tokens_)) return;
            scratch.append_to(seq);
        }
    }

    void restore_checkpoint(llama_seq_id seq, const Sequence &keys) {
        // Dropping a bad checkpoint uncovers the one before it.
        for (size_t tried = SIZE_MAX;;) {
            const Lease lease = cache_.acquire(keys, timeout_);
            if (!lease || lease.tokens() >= tried || !memory_.finish_copies(seq)) return;
            tried = lease.tokens();
            const bool is_done = import_part(lease, 0, seq, 0, lease.tokens());
            memory_.trim(seq, is_done ? lease.tokens() : 0);
            if (is_done) return;
        }
    }

    // Loads positions [begin, end) into an empty sequence. A checkpoint runs on if its batch did.
    bool import_part(const Lease &lease, size_t part, llama_seq_id seq, size_t begin, size_t end) {
        Borrow borrow = lease.borrow(part, timeout_);
        if (!borrow) return fault("stored state was damaged, and has been dropped"), false;
        const size_t n_tokens = memory_.tokens_in(borrow.size());
        const bool is_sized = memory_.is_unified() ? n_tokens == end - begin : n_tokens >= end - begin;
        const bool is_taken = is_sized && memory_.write(seq, borrow.bytes());
        // Throws if the bytes may have changed while llama.cpp read them.
        borrow.release();
        if (is_taken && memory_.spans(seq, begin, begin + n_tokens)) return true;
        // A full context is no fault of the bytes.
        if (is_sized && !is_taken && !memory_.has_room(n_tokens)) return false;
        lease.reject(part);
        counters_.objects_rejected++;
        return false;
    }

    // llama.cpp writes straight into the store.
    void put(llama_seq_id seq, const Sequence &keys, size_t block) {
        auto request = kvloft::detail::sized<kvloft_publish_request>();
        auto result = kvloft::detail::sized<kvloft_publish_result>();
        request.timeout_ms = timeout_.ms();
        request.sequence = keys.handle();
        request.block = block;
        request.reserve_size = memory_.bytes(seq);
        check(kvloft_cache_publish(cache_.handle(), &request, &result, nullptr));
        Reservation room(result.reservation);
        if (result.outcome == KVLOFT_PUBLISH_DUPLICATE) return;
        require(bool(room), "the store has no room for the state", KVLOFT_ERROR_NO_SPACE);
        require(memory_.read(seq, room.bytes()), "llama.cpp did not give the state", KVLOFT_ERROR_IO);
        counters_.objects_published += room.commit(timeout_);
    }

    const Memory &memory_;
    Cache cache_;
    size_t block_tokens_;
    Timeout timeout_;
    Counters counters_;
};

}  // namespace detail
}  // namespace kvloft::llama

#endif  // KVLOFT_LLAMA_TRANSFER_HPP
