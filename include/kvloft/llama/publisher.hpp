// Stores what a batch has completed of one request.
#ifndef KVLOFT_LLAMA_PUBLISHER_HPP
#define KVLOFT_LLAMA_PUBLISHER_HPP

#include "storage.hpp"

namespace kvloft::llama::detail {

class Publisher {
public:
    Publisher(const Memory &memory, const Layout &layout, Storage &storage, Request &request)
        : memory_(memory), layout_(layout), storage_(storage), request_(request), seq_(request.seq) {}

    // Publishes what the request has gained since it held `n_before` tokens.
    void run(size_t n_before) {
        const size_t end = layout_.whole_blocks(request_.n_held());
        if (end <= n_before) return;
        const std::vector<size_t> checkpoints = checkpoints_since(n_before);
        if ((layout_.kind == Layout::Whole && checkpoints.empty()) || !request_.audit(memory_)) return;
        try {
            const Sequence keys = storage_.cache.sequence(request_.tokens(0, end), request_.scope);
            if (layout_.kind == Layout::Whole) return put_whole(keys, checkpoints);
            for (size_t begin = layout_.whole_blocks(request_.n_published); begin < end;
                 begin += layout_.block) {
                if (!put_block(keys, begin)) return request_.stop("it was shifted in the middle");
                if (layout_.kind == Layout::BlocksAndWindow) put_window(keys, begin);
                request_.n_published = begin + layout_.block;
            }
            for (const size_t at : checkpoints) put_state(keys, Layout::tail_space, at, seq_, Part::Tail);
        } catch (const Error &error) {
            storage_.fault(error.what());
        }
    }

private:
    // Those whose state the sequence still has. A window's are stored with its blocks.
    std::vector<size_t> checkpoints_since(size_t at) const {
        std::vector<size_t> checkpoints;
        if (layout_.kind == Layout::Blocks || layout_.kind == Layout::BlocksAndWindow) return checkpoints;
        while ((at = layout_.next_checkpoint(request_, at)) <= request_.n_held())
            if (layout_.can_capture(request_, at)) checkpoints.push_back(at);
        return checkpoints;
    }

    // False if the sequence does not have the block's cells.
    bool put_block(const Sequence &keys, size_t begin) {
        const Memory::Scratch scratch(memory_);
        scratch.add(seq_, begin, begin + layout_.block);
        if (!memory_.has_cells(scratch.id(), layout_.block)) return false;
        require(memory_.drop_tail(scratch.id()), "the context has no room to cut a block",
                KVLOFT_ERROR_NO_SPACE);
        put_state(keys, 0, begin + layout_.block, scratch.id(), Part::All);
        return true;
    }

    void put_window(const Sequence &keys, size_t begin) {
        const size_t end = begin + layout_.block, oldest = memory_.begin(seq_);
        if (end <= layout_.history_start(layout_.next_checkpoint(request_, begin))) return;
        size_t piece = layout_.piece;
        // Other sequences take the cells of tokens that have left the window, even in mid-block.
        if (begin < oldest && layout_.has_short_window()) piece = memory_.window(), begin = end - piece;
        if (begin < oldest) return;
        const size_t size = memory_.tail_bytes(piece);
        put(keys, Layout::tail_space, end, (end - begin) / piece * size, [&](Span<uint8_t> room) {
            for (size_t at = 0; at < room.size(); at += size, begin += piece) {
                const Memory::Scratch scratch(memory_);
                scratch.add(seq_, begin, begin + piece);
                if (!memory_.read(scratch.id(), {&room[at], size}, Part::Tail)) return false;
            }
            return true;
        });
    }

    void put_whole(const Sequence &keys, const std::vector<size_t> &checkpoints) {
        for (const size_t at : checkpoints) put_state(keys, 0, at, seq_, Part::All);
        const Sequence marked = storage_.marks(request_.tokens(0, checkpoints.back()), request_.scope);
        // Nothing refreshes a mark, so those that were evicted are written again here.
        const size_t first = storage_.cache.match(marked, storage_.timeout).n_tokens / layout_.block;
        for (size_t block = first; block < checkpoints.back() / layout_.block; block++)
            storage_.cache.publish(marked, block, "", 1, {{}, 0, storage_.timeout});
    }

    void put_state(const Sequence &keys, uint32_t space, size_t end, llama_seq_id seq, Part part) {
        put(keys, space, end, memory_.bytes(seq, part),
            [&](Span<uint8_t> room) { return memory_.read(seq, room, part); });
    }

    // The object of the block that ends at `end`. llama.cpp writes straight into the store.
    template <class Fill>
    void put(const Sequence &keys, uint32_t space, size_t end, size_t size, Fill fill) {
        auto request = kvloft::detail::sized<kvloft_publish_request>();
        auto result = kvloft::detail::sized<kvloft_publish_result>();
        request.timeout_ms = storage_.timeout.ms();
        request.sequence = keys.handle();
        request.space = space;
        request.block = end / layout_.block - 1;
        request.reserve_size = size;
        check(kvloft_cache_publish(storage_.cache.handle(), &request, &result, nullptr));
        Reservation room(result.reservation);
        if (result.outcome == KVLOFT_PUBLISH_DUPLICATE) return;
        require(bool(room), "the store has no room for the state", KVLOFT_ERROR_NO_SPACE);
        require(fill(room.bytes()), "llama.cpp did not give the state", KVLOFT_ERROR_IO);
        storage_.counters.objects_published += room.commit(storage_.timeout);
    }

    const Memory &memory_;
    const Layout &layout_;
    Storage &storage_;
    Request &request_;
    const llama_seq_id seq_;
};

}  // namespace kvloft::llama::detail

#endif  // KVLOFT_LLAMA_PUBLISHER_HPP
