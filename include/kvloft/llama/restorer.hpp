// Gives a request the longest prefix of its prompt: from the store, or from what its sequence holds.
#ifndef KVLOFT_LLAMA_RESTORER_HPP
#define KVLOFT_LLAMA_RESTORER_HPP

#include "storage.hpp"

namespace kvloft::llama::detail {

class Restorer {
public:
    Restorer(const Memory &memory, const Layout &layout, Storage &storage, Request &request,
             const Sequence &keys)
        : memory_(memory),
          layout_(layout),
          storage_(storage),
          request_(request),
          keys_(keys),
          seq_(request.seq) {}

    // Into an empty sequence.
    void run() {
        try {
            find_branch();
            restore();
        } catch (const Error &error) {
            if (layout_.kind != Layout::Blocks) memory_.trim(seq_, 0);
            storage_.fault(error.what());
        }
        storage_.counters.tokens_restored += memory_.end(seq_);
        request_.restored(memory_, memory_.end(seq_));
    }

    // For a sequence that holds some of the prompt. False if the store has more.
    bool keep() {
        const size_t n_held = request_.n_held();
        try {
            const kvloft_match_result stored = storage_.cache.match(keys_, storage_.timeout);
            if (stored.n_tokens > n_held) return false;
            find_branch();
            request_.branch = std::max(request_.branch, stored.paged_tokens);
            // The store may have lost blocks, and a new checkpoint needs windows that the last did not.
            request_.n_published = layout_.kind == Layout::BlocksAndWindow
                                       ? stored.n_tokens
                                       : std::min(n_held, stored.paged_tokens);
            // The checkpoint at the prompt's last boundary has been passed, so the next boundary gets one.
            const size_t last = layout_.whole_blocks(request_.n_prompt() - 1);
            if (last <= n_held && stored.n_tokens < last) request_.branch = last + layout_.block;
        } catch (const Error &error) {
            storage_.fault(error.what());
        }
        storage_.counters.tokens_kept += n_held;
        return true;
    }

private:
    // Only bad bytes are removed from the store: a full context is no fault of theirs.
    enum Outcome { Done, Damaged, Bad, NoRoom };

    void find_branch() {
        if (layout_.kind != Layout::Whole) return;
        const Sequence marks = storage_.marks(request_.tokens(0, request_.n_prompt()), request_.scope);
        request_.branch = storage_.cache.match(marks, storage_.timeout).n_tokens;
    }

    Lease acquire(size_t known_tokens, size_t max_tokens) const {
        return storage_.cache.acquire(keys_, MatchOptions{0, known_tokens, max_tokens, {}, storage_.timeout});
    }

    // Blocks alone serve any length. With a tail, a failure leaves nothing, and a shorter length is tried.
    void restore() {
        for (size_t most = request_.n_prompt(); most >= layout_.block;) {
            const Lease lease = acquire(0, most);
            request_.branch = std::max<size_t>(request_.branch, lease.match().paged_tokens);
            if (!lease) return;
            most = load(lease);
            if (most == lease.tokens() || layout_.kind == Layout::Blocks) return;
            memory_.trim(seq_, 0);
        }
    }

    // Gives the lease's length, or else the most that is still worth trying.
    size_t load(const Lease &lease) {
        const size_t n_tokens = lease.tokens();
        if (layout_.kind == Layout::Whole) return load_whole(lease) == Done ? n_tokens : n_tokens - 1;
        if (layout_.kind == Layout::BlocksAndWindow)
            if (const Outcome outcome = load_window(lease)) return outcome == NoRoom ? 0 : n_tokens - 1;
        for (size_t begin = 0; begin < n_tokens; begin += layout_.block)
            if (load_block(lease, begin) != Done) return begin;
        // It comes last, since each block that is appended removes the recurrent state.
        if (layout_.kind == Layout::BlocksAndRecurrent && load_recurrent(lease) != Done) return n_tokens - 1;
        return n_tokens;
    }

    template <class Write>
    Outcome import(const Lease &lease, size_t part, Write write) {
        Borrow borrow = lease.borrow(part, storage_.timeout);
        if (!borrow) return storage_.fault("stored state was damaged, and has been dropped"), Damaged;
        const Outcome outcome = write(borrow.bytes());
        // Throws if the bytes may have changed while llama.cpp read them.
        borrow.release();
        if (outcome == Bad) lease.reject(part), storage_.counters.objects_rejected++;
        return outcome;
    }

    // llama.cpp empties the sequence that it loads into, so each block comes in through the spare one.
    Outcome load_block(const Lease &lease, size_t begin) {
        const Memory::Scratch scratch(memory_);
        const size_t end = begin + layout_.block;
        const Outcome outcome = import(lease, begin / layout_.block, [&](Span<const uint8_t> bytes) {
            if (bytes.size() != memory_.block_bytes(layout_.block)) return Bad;
            if (!memory_.write(scratch.id(), bytes)) return memory_.has_room(seq_, end) ? Bad : NoRoom;
            return scratch.is_block(begin, end) ? Done : Bad;
        });
        if (outcome == Done) scratch.append_to(seq_);
        return outcome;
    }

    Outcome load_recurrent(const Lease &lease) {
        return import(lease, lease.parts_of(Layout::tail_space).first_part, [&](Span<const uint8_t> bytes) {
            const bool is_taken =
                bytes.size() == memory_.tail_bytes(1) && memory_.write(seq_, bytes, Part::Tail);
            return is_taken && memory_.spans(seq_, lease.tokens() - 1, lease.tokens()) ? Done : Bad;
        });
    }

    // The tokens before the window matter only to rounding and to trims, so it does without if it must.
    Outcome load_window(const Lease &lease) {
        const bool wants_history = memory_.keeps_history() || memory_.is_alone(seq_);
        if (wants_history && load_history(lease)) return load_pieces(lease, next_after_history(lease));
        memory_.trim(seq_, 0);
        return load_pieces(lease, memory_.window_start(lease.tokens()));
    }

    size_t next_after_history(const Lease &lease) const {
        return std::max(memory_.end(seq_), layout_.history_start(lease.tokens()));
    }

    // A lease has one window of parts, so those before it take a row of leases.
    bool load_history(const Lease &lease) try {
        const size_t first = lease.parts_of(Layout::tail_space).first_block * layout_.block;
        for (size_t start; (start = next_after_history(lease)) < first;) {
            const size_t end = layout_.whole_blocks(start) + (lease.tokens() - first);
            const Lease earlier = acquire(end, end);
            if (earlier.tokens() != end || load_pieces(earlier, start) != Done || memory_.end(seq_) != end)
                return false;
        }
        return true;
    } catch (const Error &error) {
        if (error.status() != KVLOFT_ERROR_BUSY) throw;
        return false;
    }

    // Appends the pieces of the lease's window that end after `start`.
    Outcome load_pieces(const Lease &lease, size_t start) {
        const size_t size = memory_.tail_bytes(layout_.piece), n_pieces = layout_.block / layout_.piece;
        const kvloft_parts parts = lease.parts_of(Layout::tail_space);
        for (size_t index = 0; index < parts.n_parts; index++) {
            size_t begin = (parts.first_block + index) * layout_.block;
            if (begin + layout_.block <= start) continue;
            const Outcome outcome = import(lease, parts.first_part + index, [&](Span<const uint8_t> bytes) {
                if (layout_.has_short_window() && bytes.size() == memory_.tail_bytes(memory_.window())) {
                    // What came before would lie behind a gap.
                    memory_.trim(seq_, 0);
                    return load_piece(bytes, begin + layout_.block - memory_.window(), memory_.window());
                }
                if (bytes.size() != n_pieces * size) return Bad;
                for (size_t at = 0; at < bytes.size(); at += size, begin += layout_.piece) {
                    if (begin + layout_.piece <= start) continue;
                    if (const Outcome failure = load_piece({&bytes[at], size}, begin, layout_.piece))
                        return failure;
                }
                return Done;
            });
            if (outcome != Done) return outcome;
        }
        return Done;
    }

    Outcome load_piece(Span<const uint8_t> bytes, size_t begin, size_t n_tokens) const {
        const Memory::Scratch scratch(memory_);
        const size_t end = begin + n_tokens, n_live = std::min(end, memory_.window() + n_tokens);
        if (!memory_.write(scratch.id(), bytes, Part::Tail))
            return memory_.is_alone(seq_) && n_live <= memory_.ring() ? Bad : NoRoom;
        if (!memory_.spans(scratch.id(), begin, end)) return Bad;
        scratch.append_to(seq_);
        return Done;
    }

    // A checkpoint runs on if its batch did, and is cut back here.
    Outcome load_whole(const Lease &lease) {
        if (!memory_.finish_copies(seq_)) return NoRoom;
        const size_t n_tokens = lease.tokens();
        return import(lease, 0, [&](Span<const uint8_t> bytes) {
            if (!memory_.write(seq_, bytes)) {
                const size_t most =
                    memory_.ring_wraps() ? n_tokens + memory_.ring() : memory_.tokens_in(bytes.size());
                const bool has_ring = !memory_.window() || memory_.is_alone(seq_);
                return has_ring && memory_.has_room(seq_, most) ? Bad : NoRoom;
            }
            const size_t end = memory_.end(seq_);
            if (!memory_.has_ends(seq_, end) || !memory_.has_cells(seq_, end)) return Bad;
            if (!memory_.aim_at_oldest(seq_)) return NoRoom;
            return memory_.can_go_back(seq_, n_tokens) && memory_.trim(seq_, n_tokens) ? Done : Bad;
        });
    }

    const Memory &memory_;
    const Layout &layout_;
    Storage &storage_;
    Request &request_;
    const Sequence &keys_;
    const llama_seq_id seq_;
};

}  // namespace kvloft::llama::detail

#endif  // KVLOFT_LLAMA_RESTORER_HPP
