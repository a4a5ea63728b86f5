// The index: which worker holds how much of a prompt, and which one should get it.
#ifndef KVLOFT_INDEX_HPP
#define KVLOFT_INDEX_HPP

#include <optional>

#include "filter.hpp"

namespace kvloft {

struct Worker : kvloft_worker {
    Worker(uint64_t worker_id, uint32_t worker_rank = 0) noexcept : kvloft_worker{worker_id, worker_rank} {}
};

using Overlap = kvloft_overlap;
using Candidate = kvloft_candidate;
using Choice = kvloft_choice;
using BatchReport = kvloft_batch_report;

enum class IndexTier : uint32_t {
    device = KVLOFT_INDEX_DEVICE,
    host = KVLOFT_INDEX_HOST,
    disk = KVLOFT_INDEX_DISK
};

// A field of 0 is its default, and KVLOFT_WEIGHT_NONE turns a weight off.
struct Selection : kvloft_selection {
    explicit Selection(uint64_t request_seed = 0) noexcept
        : kvloft_selection(detail::sized<kvloft_selection>()) {
        seed = request_seed;
    }
};

class IndexOptions {
public:
    IndexOptions(uint32_t block_tokens) noexcept { raw_.block_tokens = block_tokens; }

    IndexOptions &max_bytes(uint64_t bytes) noexcept {
        raw_.max_bytes = bytes;
        return *this;
    }
    IndexOptions &count_copies(bool counts = true) noexcept {
        raw_.flags = counts ? KVLOFT_INDEX_COUNT_COPIES : 0;
        return *this;
    }
    // The filter must last until the index has been opened.
    IndexOptions &filter(const Filter &filter) noexcept {
        raw_.filter = filter.get();
        return *this;
    }

private:
    friend class Index;
    kvloft_index_options raw_ = detail::sized<kvloft_index_options>();
};

class Index {
public:
    static Index open(const IndexOptions &options) { return Index(options.raw_); }
    static Index load(IndexOptions options, Span<const uint8_t> dump) {
        if (dump.empty()) throw Error(KVLOFT_ERROR_DAMAGED, "the index dump is empty");
        options.raw_.dump = dump.data();
        options.raw_.dump_size = dump.size();
        return Index(options.raw_);
    }

    void insert(Worker worker, std::optional<uint64_t> parent, Span<const uint64_t> ids, const Prompt &blocks,
                IndexTier tier = IndexTier::device) const {
        auto raw = blocks.raw();
        check(kvloft_index_insert(get(), worker, static_cast<uint32_t>(tier), parent ? &*parent : nullptr,
                                  ids.data(), ids.size(), &raw));
    }
    void remove(Worker worker, Span<const uint64_t> ids, IndexTier tier = IndexTier::device) const {
        check(kvloft_index_remove(get(), worker, static_cast<uint32_t>(tier), ids.data(), ids.size()));
    }
    void clear(Worker worker) const { check(kvloft_index_clear(get(), worker, KVLOFT_INDEX_ALL_TIERS)); }
    void clear(Worker worker, IndexTier tier) const {
        check(kvloft_index_clear(get(), worker, static_cast<uint32_t>(tier)));
    }
    void remove_worker(Worker worker) const { check(kvloft_index_remove_worker(get(), worker)); }

    // A batch with the publisher's number. After KVLOFT_OUTCOME_GAP, replay or restart.
    [[nodiscard]] BatchReport apply(Worker worker, uint64_t sequence, Span<const uint8_t> batch) const {
        return take(worker, KVLOFT_BATCH_NUMBERED, sequence, batch);
    }
    // A batch from a transport that loses nothing.
    BatchReport apply(Worker worker, Span<const uint8_t> batch) const {
        return take(worker, KVLOFT_BATCH_UNNUMBERED, 0, batch);
    }
    // Forgets what the worker held, and goes on from this batch.
    BatchReport restart(Worker worker, uint64_t sequence, Span<const uint8_t> batch) const {
        return take(worker, KVLOFT_BATCH_RESTART, sequence, batch);
    }

    // The answer lies in `buffer`. With a buffer that is kept between calls, nothing is allocated.
    Span<const Overlap> query(const Prompt &prompt, std::vector<Overlap> &buffer) const {
        auto raw = prompt.raw();
        for (;;) {
            size_t count = 0;
            auto status = kvloft_index_query(get(), &raw, buffer.data(), buffer.size(), &count);
            if (count <= buffer.size()) {
                check(status);
                return {buffer.data(), count};
            }
            buffer.resize(count);
        }
    }
    std::vector<Overlap> query(const Prompt &prompt) const {
        std::vector<Overlap> overlaps(64);
        overlaps.resize(query(prompt, overlaps).size());
        return overlaps;
    }

    Choice route(const Prompt &prompt, Span<const Candidate> candidates,
                 const Selection &selection = Selection()) const {
        auto raw = prompt.raw();
        auto choice = detail::sized<Choice>();
        check(kvloft_index_route(get(), &raw, candidates.data(), candidates.size(), sizeof(Candidate),
                                 &selection, &choice));
        return choice;
    }

    kvloft_index_stats stats(std::optional<Worker> worker = {}) const {
        auto stats = detail::sized<kvloft_index_stats>();
        check(kvloft_index_get_stats(get(), worker ? &*worker : nullptr, &stats));
        return stats;
    }
    std::vector<uint8_t> dump() const {
        return detail::collect([&](auto sink, void *user) { return kvloft_index_dump(get(), sink, user); });
    }
    kvloft_index *get() const noexcept { return index_.get(); }

private:
    explicit Index(const kvloft_index_options &options) {
        kvloft_index *index;
        check(kvloft_index_open(&options, &index));
        index_.reset(index);
    }
    BatchReport take(Worker worker, uint32_t mode, uint64_t sequence, Span<const uint8_t> batch) const {
        auto report = detail::sized<BatchReport>();
        check(kvloft_index_apply(get(), worker, mode, sequence, batch.data(), batch.size(), &report));
        return report;
    }

    detail::Owned<kvloft_index, kvloft_index_close> index_;
};

inline Choice select_worker(Span<const Overlap> overlaps, size_t prompt_tokens, uint32_t block_tokens,
                            Span<const Candidate> candidates, const Selection &selection = Selection()) {
    auto choice = detail::sized<Choice>();
    check(kvloft_select_worker(overlaps.data(), overlaps.size(), prompt_tokens, block_tokens,
                               candidates.data(), candidates.size(), sizeof(Candidate), &selection, &choice));
    return choice;
}

}  // namespace kvloft

#endif  // KVLOFT_INDEX_HPP
