// An engine's pool of pages, and which of them are its own to use.
#pragma once

#include "input.hpp"

namespace calls {

class Pages {
public:
    static constexpr uint32_t count = 12, page_bytes = 96;
    kvloft_pool *pool = nullptr;

    void open(kvloft_store *store) {
        const kvloft_region region = {sizeof region, KVLOFT_MEMORY_HOST, memory_, sizeof memory_, 0, 0, 0};
        kvloft_plane plane{};
        plane.page_stride = plane.run_bytes = page_bytes;
        OK(kvloft_store_register(store, &region, &plane.region));
        OK(kvloft_pool_new(store, &plane, 1, sizeof plane, count, &pool));
    }

    uint8_t *bytes(uint32_t page) {
        CHECK(page < count && is_taken_[page]);
        return memory_[page];
    }

    // As many as are free, up to `most`.
    Numbers take(size_t most) {
        Numbers pages;
        for (uint32_t page = 0; page < count && pages.size() < most; page++)
            if (!std::exchange(is_taken_[page], true)) pages.push_back(page);
        return pages;
    }

    // A free page is overwritten, so whoever still reads it is found out.
    void release(const uint32_t *pages, size_t n_pages) {
        for (size_t at = 0; at < n_pages; at++)
            memset(bytes(pages[at]), 0, page_bytes), is_taken_[pages[at]] = false;
    }
    void release(const Numbers &pages) { release(pages.data(), pages.size()); }

    // Takes back what a publish or a fetch did not keep.
    void settle(const Numbers &pages, const Numbers &freed, const kvloft_publish_result &result) {
        CHECK(result.n_duplicate + result.n_stored + result.n_refused == pages.size());
        CHECK(result.n_displaced <= result.n_freed && result.n_freed <= pages.size());
        release(freed.data(), result.n_freed);
        release(pages.data() + pages.size() - result.n_refused, result.n_refused);
    }

    size_t n_taken() const { return std::count(is_taken_, is_taken_ + count, true); }

private:
    uint8_t memory_[count][page_bytes] = {};
    bool is_taken_[count] = {};
};

// A copy of a list of pages for a call, which may have one that is outside the pool.
inline Numbers listed(Input &in, Numbers pages) {
    if (!pages.empty() && in.spoils()) in.one_of(pages) = in.coin() ? Pages::count : KVLOFT_NO_PAGE;
    return pages;
}

}  // namespace calls
