// Calls on a cache of one or two spaces, with a store, resident pages or both, as an engine would make them.
#pragma once

#include "sequences.hpp"
#include "store.hpp"

namespace calls {

class CacheCalls {
public:
    // The cache and the pools keep the store open.
    CacheCalls(Input &input, const std::string &url) : in_(input) {
        const uint32_t shape = in_.below(4), second = in_.below(6), limits = in_.below(256);
        has_store_ = shape != 0, is_resident_ = shape != 1, n_spaces_ = second < 3 ? 1 : 2;
        kvloft_store *store = connect(url);
        kvloft_space spaces[2] = {};
        for (uint32_t space = 0; space < n_spaces_; space++) {
            pages_[space].open(store);
            spaces[space].pool = is_resident_ ? pages_[space].pool : nullptr;
        }
        spaces[1].kind = second == 3   ? KVLOFT_SPACE_PAGED
                         : second == 4 ? KVLOFT_SPACE_RECURRENT
                                       : KVLOFT_SPACE_WINDOW;
        spaces[1].checkpoint_interval = second == 4 ? block_tokens : 0;
        spaces[1].window_tokens = second == 5 ? block_tokens + 1 : 0;

        auto resident = in_.blank<kvloft_resident_options>();
        resident.flags = KVLOFT_RESIDENT_EVENTS, resident.pool = pages_[0].pool;
        resident.offload = has_store_ ? limits % 3 : 0, resident.policy = limits / 4 % 2;
        resident.max_bytes = limits & 8 ? 4 * Pages::page_bytes : 0, resident.max_variants = limits / 16 % 4;
        auto options = in_.blank<kvloft_cache_options>();
        options.block_tokens = block_tokens, options.store = has_store_ ? store : nullptr;
        options.spaces = spaces, options.n_spaces = n_spaces_, options.space_stride = sizeof *spaces;
        options.resident = is_resident_ ? &resident : nullptr;
        options.max_leased_bytes = limits > 200 ? 5 * Pages::page_bytes : 0;
        const kvloft_field identity = {"weights", "fuzz", 4};
        OK(kvloft_cache_open(&identity, 1, &options, &cache_));
        store_ = store;
    }

    void step() {
        Sequence &sequence = in_.one_of(sequences_);
        const uint32_t space = in_.below(n_spaces_);
        if (sequence.handle) call(sequence, space);
        else start(in_, cache_, sequence);
        for (uint32_t each = 0; is_resident_ && each < n_spaces_; each++)
            for (const Sequence &live : sequences_)
                if (live.handle) check_pages(in_, live, each, pages_[each]);
    }

    // The index must take every event that the cache emits.
    void feed(kvloft_index *index, kvloft_worker worker) {
        Bytes batch;
        const auto keep = [](void *batch, const uint8_t *bytes, size_t size) {
            static_cast<Bytes *>(batch)->assign(bytes, bytes + size);
        };
        kvloft_batch_report report{};
        report.struct_size = sizeof report;
        if (!is_resident_ ||
            !in_.works(kvloft_cache_take_events(in_.pointer(cache_), 0, nullptr, keep, &batch)) ||
            batch.empty())
            return;
        OK(kvloft_index_apply(index, worker, KVLOFT_BATCH_UNNUMBERED, 0, batch.data(), batch.size(),
                              &report));
        check_at(report.rejected_events == 0, report.first_rejection, __FILE__, __LINE__);
    }

    // With nothing held, every page comes back.
    void end() {
        for (Sequence &sequence : sequences_) calls::end(sequence);
        for (Lease &lease : leases_) release(lease);
        OK(kvloft_store_flush(store_, 0));
        auto usage = in_.blank<kvloft_cache_usage>();
        OK(kvloft_cache_stats(cache_, &usage));
        CHECK(usage.live_leases == 0 && usage.leased_bytes == 0 && usage.pinned_bytes == 0);
        CHECK(usage.resident_bytes == (pages_[0].n_taken() + pages_[1].n_taken()) * Pages::page_bytes);
        for (uint32_t space = 0; is_resident_ && space < n_spaces_; space++) {
            auto request = in_.blank<kvloft_evict_request>();
            request.space = space, request.target_bytes = Pages::count * Pages::page_bytes;
            evict(request, Pages::count);
        }
        CHECK(pages_[0].n_taken() + pages_[1].n_taken() == 0);
        OK(kvloft_store_close(store_, 0) | kvloft_pool_free(pages_[0].pool) | kvloft_cache_close(cache_) |
           kvloft_pool_free(pages_[1].pool));
    }

private:
    // Its id is kept when it ends, to be used again.
    struct Lease : Prompt {
        kvloft_lease id = 0;
        bool is_live = false, has_loaded = false;
    };

    void call(Sequence &sequence, uint32_t space) {
        Lease &lease = in_.one_of(leases_);
        const uint32_t kind = in_.below(32);
        if (kind < 2) start(in_, cache_, sequence);
        else if (kind < 3) append(in_, sequence);
        else if (kind < 4) trim(in_, sequence);
        else if (kind < 5) fork(in_, sequence, in_.one_of(sequences_));
        else if (kind < 7) advance(in_, sequence);
        else if (kind < 8) exports_.save(in_, cache_, sequence, space);
        else if (kind < 9) exports_.load(in_, cache_, sequence, space);
        else if (kind < 13) is_resident_ ? publish_pages(sequence, space) : save(sequence, space);
        else if (kind < 15) has_store_ ? publish_bytes(sequence, space) : publish_pages(sequence, space);
        else if (kind < 16) save(sequence, space);
        else if (kind < 21) acquire(sequence, lease);
        else if (kind < 26) read(lease, space);
        else if (kind < 28) consume(lease, sequence);
        else if (kind < 29) in_.coin() ? release(lease) : renew(lease);
        else if (kind < 31) evict(sequence, space);
        else purge(sequence);
    }

    // Fills free pages with some of a sequence's blocks, and gives the first of those.
    size_t compute(const Sequence &sequence, uint32_t space, Numbers &pages) {
        const size_t first = in_.below(4) ? 0 : in_.below(sequence.blocks() + 1),
                     rest = sequence.blocks() - first;
        pages = pages_[space].take(in_.below(4) ? rest : in_.below(rest + 1));
        for (size_t at = 0; at < pages.size(); at++)
            fill(pages_[space].bytes(pages[at]), Pages::page_bytes, sequence.seed(space, first + at));
        return first;
    }

    // Bytes in another block's place would be the caller's fault, so only a block past the end is tried.
    size_t block_or_none(size_t block) { return in_.spoils() ? SIZE_MAX >> in_.below(40) : block; }
    uint32_t space_or_none(uint32_t space) { return in_.spoils() ? n_spaces_ << in_.below(30) : space; }

    kvloft_publish_request publishing(const Sequence &sequence, uint32_t space, size_t block) {
        auto request = in_.blank<kvloft_publish_request>();
        request.sequence = in_.pointer(sequence.handle), request.block = block_or_none(block),
        request.space = space_or_none(space);
        request.shard = in_.number(0u), request.flags = in_.number(0u),
        request.priority = int32_t(in_.number(in_.below(4) / 3));
        return request;
    }

    void publish_pages(const Sequence &sequence, uint32_t space) {
        Numbers pages;
        auto request = publishing(sequence, space, compute(sequence, space, pages));
        Numbers given = listed(in_, pages), freed(pages.size());
        request.pages = in_.pointer(given.data()), request.n_pages = pages.size(),
        request.out_pages = given.data();
        request.out_freed = in_.pointer(freed.data()), request.classes = in_.number<uint64_t>(in_.below(4));
        auto result = in_.blank<kvloft_publish_result>();
        if (in_.works(kvloft_cache_publish(cache_, &request, &result, nullptr), {KVLOFT_ERROR_INVALID}))
            pages_[space].settle(pages, freed, result);
        else pages_[space].release(pages);
    }

    void publish_bytes(const Sequence &sequence, uint32_t space) {
        if (sequence.blocks() == 0) return;
        const size_t block = in_.coin() ? 0 : in_.below(sequence.blocks());
        const Bytes bytes = seeded(Pages::page_bytes, sequence.seed(space, block));
        auto request = publishing(sequence, space, block);
        auto result = in_.blank<kvloft_publish_result>();
        if (in_.coin()) request.reserve_size = bytes.size();
        else request.data = in_.pointer(bytes.data()), request.size = bytes.size();
        in_.works(in_.await([&](auto op) { return kvloft_cache_publish(cache_, &request, &result, op); }),
                  {KVLOFT_ERROR_INVALID});
        if (!result.reservation) return;
        void *data;
        size_t size;
        OK(kvloft_reservation_bytes(result.reservation, &data, &size));
        memcpy(data, bytes.data(), size);
        OK(kvloft_reservation_commit(result.reservation, 0, nullptr));
    }

    void save(const Sequence &sequence, uint32_t space) {
        Numbers pages;
        auto request = in_.blank<kvloft_save_request>();
        auto result = in_.blank<kvloft_transfer_result>();
        request.first_block = block_or_none(compute(sequence, space, pages)),
        request.space = space_or_none(space);
        const Numbers given = listed(in_, pages);
        request.pool = in_.pointer(pages_[space].pool), request.pages = in_.pointer(given.data()),
        request.n_pages = given.size();
        request.sequence = in_.pointer(sequence.handle), request.shard = in_.number(0u);
        in_.works(in_.await([&](auto op) { return kvloft_cache_save(cache_, &request, &result, op); }),
                  {KVLOFT_ERROR_INVALID});
        CHECK(result.n_copied <= result.n_good && result.n_good <= pages.size());
        pages_[space].release(pages);
    }

    void acquire(const Sequence &sequence, Lease &lease) {
        release(lease);
        auto request = in_.blank<kvloft_match_request>();
        auto result = in_.blank<kvloft_match_result>();
        const uint32_t way = in_.below(16);
        request.sequence = in_.pointer(sequence.handle), request.shard = in_.number(0u),
        request.space = in_.number(0u);
        request.accept = in_.number<uint32_t>(way == 15 ? KVLOFT_ACCEPT_EXACT : way % 2);
        request.step_tokens = in_.number<size_t>(way == 15 ? 2 * block_tokens : 0);
        request.known_tokens = in_.number<size_t>(0),
        request.max_tokens = in_.number<size_t>(way == 14 ? 5 : 0);
        request.ttl_ms = in_.number(way == 13 ? 1 : 10 * patience_ms);
        const auto find = way == 12 ? kvloft_cache_match : kvloft_cache_acquire;
        in_.works(in_.await([&](auto op) { return find(cache_, &request, &result, op); }),
                  {KVLOFT_ERROR_BUSY, KVLOFT_ERROR_UNSUPPORTED});
        CHECK(result.n_tokens % block_tokens == 0 &&
              (result.n_tokens == 0 || result.n_tokens < sequence.tokens.size()));
        if (result.lease) lease = {sequence, result.lease, true, false};
    }

    // A lease may have expired, and one that has ended must be refused.
    bool works_on(const Lease &lease, kvloft_status status, kvloft_status excuse = KVLOFT_OK) {
        CHECK(lease.is_live || lease.id == 0 || status != KVLOFT_OK);
        return in_.works(status, {KVLOFT_ERROR_STALE, KVLOFT_ERROR_INVALID, KVLOFT_ERROR_BUSY, excuse});
    }

    void read(Lease &lease, uint32_t space) {
        auto parts = in_.blank<kvloft_parts>();
        if (!works_on(lease, kvloft_lease_parts(cache_, lease.id, space_or_none(space), &parts)) ||
            parts.n_parts == 0)
            return;
        const uint32_t way = in_.below(8), part = in_.below(parts.n_parts);
        if (way == 0)
            works_on(lease, kvloft_lease_reject(cache_, lease.id, in_.number(parts.first_part + part)));
        else if (way < 3) borrow(lease, parts.first_part + part, lease.seed(space, parts.first_block + part));
        else if (way < 5 || !is_resident_) load(lease, space, parts);
        else fetch(lease, space, in_.coin() ? parts.n_parts : part + 1);
    }

    void borrow(const Lease &lease, size_t part, uint64_t seed) {
        kvloft_borrow *borrow = nullptr;
        const void *data;
        size_t size;
        works_on(lease, kvloft_lease_borrow(cache_, lease.id, block_or_none(part), 0, in_.pointer(&borrow)));
        if (!borrow) return;
        OK(kvloft_borrow_bytes(borrow, &data, &size));
        in_.check_hit(data, size, Pages::page_bytes, seed);
        OK(kvloft_borrow_release(borrow));
    }

    void load(Lease &lease, uint32_t space, const kvloft_parts &parts) {
        lease.has_loaded = true;
        const Numbers pages = pages_[space].take(parts.n_parts), given = listed(in_, pages);
        auto request = in_.blank<kvloft_load_request>();
        auto result = in_.blank<kvloft_transfer_result>();
        request.pool = in_.pointer(pages_[space].pool), request.pages = in_.pointer(given.data()),
        request.n_pages = given.size();
        request.lease = lease.id, request.first_part = block_or_none(parts.first_part);
        kvloft_layers *layers = nullptr, **out_layers = in_.coin() ? &layers : nullptr;
        works_on(lease, in_.await([&](auto op) {
            return kvloft_cache_load(cache_, &request, &result, out_layers, op);
        }));
        OK(kvloft_layers_free(layers));
        for (size_t at = 0; at < result.n_good; at++)
            in_.check_hit(pages_[space].bytes(pages.at(at)), Pages::page_bytes, Pages::page_bytes,
                          lease.seed(space, parts.first_block + at));
        pages_[space].release(pages);
    }

    void fetch(const Lease &lease, uint32_t space, size_t count) {
        const Numbers pages = pages_[space].take(count), given = listed(in_, pages);
        Numbers freed(pages.size());
        auto request = in_.blank<kvloft_fetch_request>();
        auto result = in_.blank<kvloft_publish_result>();
        request.lease = lease.id, request.pages = in_.pointer(given.data()), request.n_pages = given.size();
        request.out_freed = in_.pointer(freed.data()), request.space = space_or_none(space);
        // It waits for another request's load to be published, which this thread would have to do.
        const Lease &other = leases_[&lease == leases_];
        request.timeout_ms = other.has_loaded ? 1 : 0;
        works_on(lease, in_.await([&](auto op) { return kvloft_cache_fetch(cache_, &request, &result, op); }),
                 request.timeout_ms ? KVLOFT_ERROR_TIMEOUT : KVLOFT_OK);
        // A struct whose size was refused can be neither read nor filled in.
        if (request.struct_size != sizeof request || result.struct_size != sizeof result)
            pages_[space].release(pages);
        else pages_[space].settle(pages, freed, result);
    }

    void consume(Lease &lease, const Sequence &sequence) {
        if (works_on(lease, kvloft_lease_consume(cache_, lease.id, in_.pointer(sequence.handle)),
                     KVLOFT_ERROR_MISMATCH))
            lease.is_live = false;
    }

    void renew(const Lease &lease) { works_on(lease, kvloft_lease_renew(cache_, lease.id, in_.number(0u))); }

    void release(Lease &lease) {
        works_on(lease, kvloft_lease_release(cache_, lease.id));
        lease.is_live = false;
    }

    void evict(const Sequence &sequence, uint32_t space) {
        auto request = in_.blank<kvloft_evict_request>();
        kvloft_key key;
        const uint32_t way = in_.below(16);
        if ((way < 4 || !is_resident_) &&
            in_.works(kvloft_sequence_key(sequence.handle, in_.number<size_t>(in_.below(4)), &key),
                      {KVLOFT_ERROR_INVALID}))
            request.key = &key;
        else request.target_bytes = in_.number<uint64_t>(in_.below(6) * Pages::page_bytes);
        request.space = space_or_none(space), request.flags = in_.number(way % 8 > 4 ? way % 4 : 0);
        request.max_bytes = in_.number<uint64_t>(0), request.classes = in_.number<uint64_t>(way == 8 ? 2 : 0);
        request.protected_bytes = in_.number<uint64_t>(way == 9 ? Pages::page_bytes : 0);
        evict(request, in_.coin() ? Pages::count : in_.below(4));
    }

    void evict(kvloft_evict_request &request, size_t capacity) {
        Numbers freed(capacity);
        auto result = in_.blank<kvloft_evict_result>();
        request.out_pages = in_.pointer(freed.data()), request.capacity = capacity;
        if (!in_.works(kvloft_cache_evict(cache_, &request, &result), {KVLOFT_ERROR_INVALID})) return;
        CHECK(result.n_pages <= capacity && (result.n_pages == 0 || request.space < n_spaces_));
        if (result.n_pages && !(request.flags & KVLOFT_EVICT_DRY_RUN))
            pages_[request.space].release(freed.data(), result.n_pages);
    }

    // After a purge of every tier, nothing of the tenant's matches.
    void purge(const Sequence &sequence) {
        auto request = in_.blank<kvloft_purge_request>();
        request.salt = in_.pointer(&sequence.salt), request.salt_size = 1;
        const bool is_whole = has_store_ && in_.coin();
        const kvloft_status status = is_whole ? kvloft_store_purge(store_, &request, nullptr)
                                              : kvloft_cache_purge(cache_, &request, nullptr);
        if (!in_.works(status, {KVLOFT_ERROR_INVALID}) || (has_store_ && !is_whole)) return;
        in_.spoil_nothing();
        OK(kvloft_store_flush(store_, 0));
        auto wanted = in_.blank<kvloft_match_request>();
        auto result = in_.blank<kvloft_match_result>();
        wanted.sequence = sequence.handle, wanted.accept = KVLOFT_ACCEPT_BEST_EFFORT;
        OK(kvloft_cache_match(cache_, &wanted, &result, nullptr));
        CHECK(result.n_tokens == 0);
    }

    Input &in_;
    bool has_store_, is_resident_;
    uint32_t n_spaces_;
    kvloft_store *store_;
    kvloft_cache *cache_;
    Pages pages_[2];
    Sequence sequences_[3];
    Lease leases_[2];
    Exports exports_;
};

}  // namespace calls
