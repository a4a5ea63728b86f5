// Provenance, taint, and which variants of the same tokens are kept and served.
#include <set>

#include "resident.h"

namespace {

using kvloft::ResidentCache;

constexpr uint32_t clean = KVLOFT_ACCEPT_CLEAN, best_effort = KVLOFT_ACCEPT_BEST_EFFORT,
                   lossy = KVLOFT_STEP_TAINTED;

kvloft::MatchOptions accepting(uint32_t accept, size_t step_tokens = 0) {
    return {0, 0, 0, {}, {}, accept, step_tokens};
}

kvloft::Sequence prefilled(const kvloft::Cache &cache, std::string_view blocks, size_t step_tokens,
                           uint32_t flags = 0) {
    auto sequence = cache.sequence(prompt(blocks));
    for (size_t at = 0, end = prompt(blocks).size(); at < end; at += step_tokens)
        sequence.advance(KVLOFT_STEP_PREFILL, at, std::min(step_tokens, end - at), flags);
    return sequence;
}

std::string provenance(const kvloft::Sequence &sequence) {
    const auto digest = sequence.state().provenance;
    return {std::begin(digest.bytes), std::end(digest.bytes)};
}

kvloft::Placed place(const ResidentCache &cache, kvloft::Sequence sequence, Numbers pages) {
    return cache.publish_pages(sequence, 0, pages);
}

Numbers served(const ResidentCache &cache, std::string_view blocks, const kvloft::MatchOptions &options) {
    auto sequence = cache.sequence(prompt(blocks));
    cache.acquire(sequence, options).consume(sequence);
    return sequence.pages();
}

void provenance_has_the_content_and_the_steps() {
    const ResidentCache cache(identity(), options(), kvloft::ResidentOptions(8));
    auto decoded = cache.sequence(prompt("ab")), seeded = cache.sequence(prompt("ab"));
    decoded.advance(KVLOFT_STEP_PREFILL, 0, 8);
    const auto before = provenance(decoded);
    decoded.begin_step();
    decoded.advance(KVLOFT_STEP_DECODE, 8, 1);
    CHECK(place(cache, prefilled(cache, "ab", 8), {0, 1}).n_stored == 2);
    cache.acquire(seeded).consume(seeded);
    CHECK(provenance(seeded) == before);
    seeded.advance(KVLOFT_STEP_PREFILL, 8, 1);
    const std::set<std::string> all = {provenance(prefilled(cache, "ab", 8)),
                                       provenance(prefilled(cache, "ax", 8)),
                                       provenance(prefilled(cache, "ab", 4)),
                                       provenance(prefilled(cache, "ab", 8, lossy)),
                                       provenance(decoded),
                                       provenance(seeded),
                                       before};
    CHECK(all.size() == 7 && all.count(provenance(prefilled(cache, "ab", 8))));
    decoded.trim(8);
    CHECK(provenance(decoded) == before);

    auto exact = cache.sequence(prompt("ab"));
    cache.acquire(exact, accepting(KVLOFT_ACCEPT_EXACT, 8)).consume(exact);
    exact.advance(KVLOFT_STEP_PREFILL, 8, 1);
    CHECK(provenance(exact) == provenance(prefilled(cache, "ab", 8)));
}

void the_quota_keeps_clean_variants() {
    const ResidentCache cache(identity(), options(), kvloft::ResidentOptions(32));
    const auto offer = [&](size_t step_tokens, uint32_t flags, uint32_t page) {
        return place(cache, prefilled(cache, "a", step_tokens, flags), {page});
    };
    CHECK(offer(1, lossy, 1).n_stored == 1 &&
          cache.match(cache.sequence(prompt("a"))).stop == KVLOFT_STOP_TAINTED);
    CHECK(offer(2, 0, 2).n_stored == 1 && offer(2, 0, 9).n_duplicate == 1 &&
          offer(1, lossy, 9).n_duplicate == 1);
    CHECK(served(cache, "a", accepting(best_effort)) == Numbers{2});
    CHECK(offer(3, lossy, 3).freed == Numbers{1} && offer(4, 0, 4).freed == Numbers{3});
    CHECK(offer(5, lossy, 5).n_refused == 1 && offer(5, 0, 5).freed == Numbers{2});
    const auto one = cache.acquire(cache.sequence(prompt("a")), accepting(KVLOFT_ACCEPT_EXACT, 4));
    auto other = prefilled(cache, "a", 5);
    Numbers page = {9};
    CHECK(one && cache.publish_pages(other, 0, page).n_duplicate == 1 && offer(1, 0, 6).n_refused == 1);

    const ResidentCache single(identity(), options(), kvloft::ResidentOptions(32).max_variants(1));
    CHECK(place(single, prefilled(single, "abc", 4), {0, 1, 2}).n_stored == 3);
    CHECK(place(single, prefilled(single, "a", 2), {3}).n_displaced == 1 && resident(single, "abc") == 1);
    CHECK(single.evict_pages(0, 9).n_pages == 2);
}

void an_exact_request_gets_only_its_own_steps(const std::string &directory) {
    const ResidentCache paged(identity(), options(), kvloft::ResidentOptions(32));
    CHECK(place(paged, prefilled(paged, "abcd", 8), {0, 1, 2}).n_stored == 3);
    CHECK(place(paged, prefilled(paged, "abcd", 4), {10, 11, 12, 13}).n_stored == 4);
    // The third block is there, but it ends in the middle of a step.
    CHECK((served(paged, "abcd", accepting(KVLOFT_ACCEPT_EXACT, 8)) == Numbers{0, 1}));
    CHECK((served(paged, "abcd", accepting(KVLOFT_ACCEPT_EXACT, 4)) == Numbers{10, 11, 12, 13}));
    CHECK(served(paged, "abcd", accepting(KVLOFT_ACCEPT_EXACT, 12)).empty());
    THROWS(served(paged, "a", accepting(KVLOFT_ACCEPT_EXACT)), INVALID, "needs step_tokens");
    THROWS(served(paged, "a", accepting(9)), INVALID, "accept is 9");

    const auto stored =
        kvloft::Cache::open(identity(), options().store(kvloft::Store::connect(directory + "?size=16MiB")));
    for (size_t block = 0; block < 4; block++)
        stored.publish(prefilled(stored, "abcd", block < 3 ? 4 : 8), block, "x", 1);
    const auto sequence = stored.sequence(prompt("abcd"));
    CHECK(stored.match(sequence).n_tokens == 16 &&
          !stored.acquire(sequence, accepting(KVLOFT_ACCEPT_EXACT, 8)));
    CHECK(stored.match(sequence, accepting(KVLOFT_ACCEPT_EXACT, 4)).n_tokens == 12);
}

void taint_is_inherited_through_the_store(const std::string &directory) {
    const auto store = kvloft::Store::connect(directory + "?size=16MiB");
    const auto cache = kvloft::Cache::open(identity(), options().store(store));
    cache.publish(prefilled(cache, "abc", 4), 0, "clean", 5);
    for (size_t block : {0, 1}) cache.publish(prefilled(cache, "abc", 4, lossy), block, "lossy", 5);
    auto sequence = cache.sequence(prompt("abc"));
    CHECK(cache.match(sequence).n_tokens == 4 && cache.match(sequence).stop == KVLOFT_STOP_TAINTED);
    {
        // This engine reports nothing, and does not even consume its lease.
        const auto lease = cache.acquire(sequence, accepting(best_effort));
        CHECK(memcmp(lease.borrow(0).data(), "clean", 5) == 0 &&
              memcmp(lease.borrow(1).data(), "lossy", 5) == 0);
    }
    CHECK(cache.publish(sequence, 2, "later", 5) == KVLOFT_PUBLISH_STORED && sequence.fork().state().tainted);
    cache.publish(prefilled(cache, "abc", 4), 1, "clean", 5);
    CHECK(cache.match(sequence, accepting(clean)).n_tokens == 8 &&
          cache.match(sequence, accepting(best_effort)).n_tokens == 12);
    // Stored clean state is preferred to tainted pages that go no further.
    const ResidentCache paged(identity(), options().store(store), kvloft::ResidentOptions(4));
    CHECK(place(paged, prefilled(paged, "ab", 4, lossy), {0, 1}).n_stored == 2);
    CHECK(paged.acquire(paged.sequence(prompt("ab")), accepting(best_effort)).parts() == 2);
    CHECK(paged.match(paged.sequence(prompt("abc")), accepting(best_effort)).resident_tokens == 8);
    sequence.trim(4);
    CHECK(!sequence.state().tainted && cache.evict(sequence.key(0)).objects == 2);
}

}  // namespace

int main(int, char **argv) {
    const std::string memory = argv[1], disk = argv[2];
    provenance_has_the_content_and_the_steps();
    the_quota_keeps_clean_variants();
    an_exact_request_gets_only_its_own_steps(memory + "/exact");
    taint_is_inherited_through_the_store(disk + "/taint");
}
