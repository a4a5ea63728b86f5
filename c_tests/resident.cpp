// Resident pages with no store: sequences, publish, leases, eviction, purge and events.
#include "resident.h"

namespace {

using kvloft::ResidentCache;
using kvloft::ResidentOptions;

constexpr uint64_t page = 100;

ResidentOptions pages() { return ResidentOptions(32, page).policy(KVLOFT_POLICY_LRU); }
ResidentCache open(const ResidentOptions &resident = pages()) { return {identity(), options(), resident}; }
Numbers evict(const ResidentCache &cache, size_t blocks, const kvloft::EvictOptions &limits = {}) {
    return cache.evict_pages(blocks * page, 32, limits).pages;
}

void a_publish_says_what_happened() {
    const auto cache = open(pages().max_bytes(5 * page));
    CHECK(publish(cache, "abc", {1, 2, 3}).outcome == KVLOFT_PUBLISH_STORED);
    auto sequence = cache.sequence(prompt("abxy"));
    Numbers own = {1, 5, 6, 7};
    auto placed = cache.publish_pages(sequence, 0, own);
    CHECK(placed.n_duplicate == 2 && placed.n_stored == 2 && placed.freed == Numbers{5});
    CHECK(
        (own == Numbers{1, 2, 6, 7} && sequence.pages() == own && cache.stats().resident_bytes == 5 * page));
    CHECK(publish(cache, "ab", {8, 9}).outcome == KVLOFT_PUBLISH_DUPLICATE);

    CHECK(publish(cache, "q", {8}, {1, -1, {}}).outcome == KVLOFT_PUBLISH_REFUSED);
    placed = publish(cache, "qr", {8, 9});
    CHECK(placed.n_stored == 1 && placed.n_refused == 1 && placed.n_displaced == 1 &&
          placed.freed == Numbers{3});
    CHECK(publish(cache, "mn", {9}).n_refused == 1);

    THROWS(publish(cache, "st", {9, 6}), INVALID, "page 6 holds another resident block");
    THROWS(publish(cache, "st", {9, 9}), INVALID, "listed twice");
    THROWS(publish(cache, "s", {32}), INVALID, "outside a pool of 32");
    THROWS(cache.publish_pages(sequence, 1, own), INVALID, "block is 4");
    THROWS(cache.publish(sequence, 0, "x", 1), INVALID, "without a store");
    CHECK(publish(cache, "s", {9}).freed == Numbers{8});
}

void sequences_grow_fork_and_trim() {
    const auto cache = open();
    const Numbers tokens = prompt("abc");
    auto sequence = cache.sequence({tokens.data(), 6});
    Numbers own = {4};
    CHECK(cache.publish_pages(sequence, 0, own).n_stored == 1);
    for (size_t at = 6; at < tokens.size(); at++) sequence.append({&tokens[at], 1});
    own = {5, 6};
    CHECK(cache.publish_pages(sequence, 1, own).n_stored == 2 && resident(cache, "abc") == 3);

    auto fork = sequence.fork();
    CHECK(fork.pages() == sequence.pages() && cache.stats().pinned_bytes == 3 * page);
    sequence.trim(5);
    CHECK(sequence.pages() == Numbers{4} && evict(cache, 9).empty());
    fork.trim(8);
    fork.append(prompt("z"));
    own = {7};
    CHECK(cache.publish_pages(fork, 2, own).n_stored == 1 && resident(cache, "abz") == 3);
    CHECK(evict(cache, 9) == Numbers{6});
    THROWS(sequence.trim(6), INVALID, "has only 5");

    const kvloft_media early[] = {{kvloft::digest("i", 1), 4, 2}}, image[] = {{early->digest, 5, 2}};
    THROWS(sequence.append({&tokens[5], 8}, early), INVALID, "does not lie within");
    sequence.append({&tokens[5], 8}, image);
    const auto whole = cache.sequence(tokens, kvloft::Scope().media(image->digest, 5, 2));
    CHECK(cache.match(sequence).n_tokens == block_tokens);
    CHECK(memcmp(sequence.key(2).block, whole.key(2).block, 16) == 0);
}

void leases_pin_expire_and_have_a_budget() {
    const ResidentCache cache(identity(), options().max_leased_bytes(4 * page), pages());
    CHECK(publish(cache, "abc", {1, 2, 3}).n_stored + publish(cache, "xy", {4, 5}).n_stored == 5);
    auto sequence = cache.sequence(prompt("abcd")), other = cache.sequence(prompt("xy"));
    const auto found = cache.match(sequence);
    CHECK(found.n_tokens == 12 && found.stop == KVLOFT_STOP_MISSING && cache.stats().pinned_bytes == 0);

    auto first = cache.acquire(sequence), second = cache.acquire(sequence);
    CHECK(cache.stats().leased_bytes == 3 * page && cache.stats().live_leases == 2);
    THROWS(cache.acquire(other), BUSY, "budget");
    OK(kvloft_lease_release(cache.handle(), first.match().lease));
    FAILS(kvloft_lease_release(cache.handle(), first.match().lease), STALE, "released already");
    CHECK(cache.stats().pinned_bytes == 3 * page);
    THROWS(second.consume(other), INVALID, "not the sequence's");
    second.renew(1h);
    second.consume(sequence);
    CHECK((sequence.pages() == Numbers{1, 2, 3} && cache.stats().leased_bytes == 0));

    auto idle = cache.acquire(other);
    idle.renew(5ms);
    await([&] { return cache.stats().pinned_bytes == 3 * page; });
    THROWS(idle.consume(other), STALE, "expired");
    CHECK((cache.stats().expired_leases == 1 && resident(cache, "xy") == 2 &&
           evict(cache, 9) == Numbers{5, 4}));

    kvloft_match_request request{};
    request.struct_size = sizeof request;
    request.sequence = sequence.handle();
    auto result = found;
    kvloft_op *op;
    OK(kvloft_cache_acquire(cache.handle(), &request, &result, &op));
    CHECK(finish(op).status == KVLOFT_OK && result.lease && result.resident_tokens == 12);
}

void eviction_keeps_to_its_limits() {
    const auto cache = open();
    CHECK(publish(cache, "abc", {1, 2, 3}).n_stored && publish(cache, "mno", {4, 5, 6}, {2, 0, {}}).n_stored);
    CHECK(publish(cache, "xy", {7, 8}, {1, -1, {}}).n_stored && publish(cache, "ab", {9, 10}).n_duplicate);

    auto asked = cache.evict_pages(9 * page, 32, {0, 0, 0, KVLOFT_EVICT_DRY_RUN, {}});
    CHECK(asked.outcome == KVLOFT_EVICT_SHORT && asked.bytes == 8 * page && asked.pages.empty());
    CHECK(evict(cache, 4, {0, 2, 0, KVLOFT_EVICT_ALL_OR_NOTHING, {}}).empty());
    CHECK(cache.evict_pages(1, 32, {page - 1, 0, 0, 0, {}}).outcome == KVLOFT_EVICT_SHORT);
    CHECK(cache.stats().resident_bytes == 8 * page);

    CHECK((cache.evict_pages(page + 1, 32).pages == Numbers{8, 7}));
    CHECK(evict(cache, 9, {0, 2, page + 1, 0, {}}) == Numbers{6});
    CHECK((evict(cache, 9, {3 * page + 1, 0, 0, 0, {}}) == Numbers{3, 5, 4}));

    CHECK(publish(cache, "abz", {3}).n_stored == 1);
    const auto sequence = cache.sequence(prompt("abz"));
    {
        const auto lease = cache.acquire(sequence);
        CHECK(cache.evict_pages(sequence.key(1), 32).outcome == KVLOFT_EVICT_PINNED);
    }
    CHECK((cache.evict_pages(sequence.key(1), 32).pages == Numbers{3, 2} && resident(cache, "abz") == 1));
    CHECK(cache.evict_pages(sequence.key(1), 32).outcome == KVLOFT_EVICT_MISSING);
}

void a_purge_hides_at_once_and_frees_later() {
    const auto cache = open();
    const auto red = kvloft::Scope().salt("red");
    CHECK(publish(cache, "ab", {1, 2}).n_stored && publish(cache, "ab", {3, 4}, {}, red).n_stored);
    auto running = cache.sequence(prompt("ac"), red);
    cache.acquire(running).consume(running);
    CHECK(cache.purge_salt("red") == 2 && resident(cache, "ab", red) == 0 && resident(cache, "ab") == 2);
    Numbers own = {5};
    CHECK(cache.publish_pages(running, 1, own).n_refused == 1 && evict(cache, 0) == Numbers{4});
    running.trim(0);
    CHECK(cache.stats().purged_bytes == page && evict(cache, 1) == Numbers{3});
    CHECK(cache.purge_all() == 2 && evict(cache, 0).size() == 2);
}

// The engine frees what is refused, and an eviction would then hand the same page back.
void a_page_of_the_cache_is_never_refused() {
    const auto cache = open();
    auto running = cache.sequence(prompt("abc"));
    Numbers own = {1, 2};
    CHECK(cache.publish_pages(running, 0, own).n_stored == 2);
    THROWS(publish(cache, "xy", {1}), INVALID, "page 1 holds another resident block");
    CHECK(cache.purge_all() == 2);
    own = {1, 2, 3};
    const auto placed = cache.publish_pages(running, 0, own);
    CHECK(placed.n_duplicate == 2 && placed.n_refused == 1 && placed.freed.empty());
}

void events_feed_an_index() {
    const auto cache = open(pages().events());
    const auto index = kvloft::Index::open(block_tokens);
    const Numbers tokens = prompt("abc");
    const auto indexed = [&] {
        const auto overlaps = index.query(kvloft::Prompt(tokens).lora("tuned").salt("red"));
        return overlaps.empty() ? 0 : overlaps[0].device_blocks;
    };
    const auto scope = kvloft::Scope().salt("red").adapter(kvloft::digest("t", 1), 1).adapter_name("tuned");
    CHECK(publish(cache, "ab", {1, 2}, {}, scope).n_stored && publish(cache, "abc", {3}, {}, scope).n_stored);
    CHECK(evict(cache, 1).size() == 1);
    cache.feed(index, {1, 0});
    CHECK(indexed() == 2 && cache.take_batch().empty() && publish(cache, "abc", {3}, {}, scope).n_stored);
    CHECK(index.apply({1, 0}, cache.take_batch()).applied_events == 1 && indexed() == 3);
    cache.purge_all();
    cache.feed(index, {1, 0});
    CHECK(indexed() == 0);
    THROWS(open().take_batch(), INVALID, "without events");
}

void bad_options_are_named() {
    THROWS(kvloft::Cache::open(identity(), options()), INVALID, "neither a store nor resident pages");
    THROWS(open(ResidentOptions(0)), INVALID, "no pool has 0 pages");
    THROWS(open(ResidentOptions(UINT32_MAX)), LIMIT, "pages");
    THROWS(open(pages().max_bytes(page - 1)), INVALID, "less than one page");
    THROWS(open(pages().policy(9)), INVALID, "policy is 9");
    THROWS(open(pages().offload(KVLOFT_OFFLOAD_WRITE_BACK)), INVALID, "needs a store and a pool");
    THROWS(open(pages().max_variants(17)), LIMIT, "max_variants is 17");
}

}  // namespace

int main() {
    a_publish_says_what_happened();
    sequences_grow_fork_and_trim();
    leases_pin_expire_and_have_a_budget();
    eviction_keeps_to_its_limits();
    a_purge_hides_at_once_and_frees_later();
    a_page_of_the_cache_is_never_refused();
    events_feed_an_index();
    bad_options_are_named();
}
