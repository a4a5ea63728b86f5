// Models with several spaces, resident and stored: what can be resumed, what is evicted, and what is refused.
#include "resident.h"

namespace {

using kvloft::ResidentCache;
using kvloft::Space;

enum : uint32_t { kv, window, recurrent, encoder };
constexpr uint32_t none = KVLOFT_NO_PAGE;

// The window needs the two blocks before a length.
kvloft::CacheOptions hybrid() {
    return options()
        .space(Space(KVLOFT_SPACE_PAGED).pages(32, 100))
        .space(Space(KVLOFT_SPACE_WINDOW).window_tokens(2 * block_tokens + 1).pages(32, 10))
        .space(Space(KVLOFT_SPACE_RECURRENT).checkpoint_interval(4 * block_tokens).pages(8, 1000))
        .space(Space(KVLOFT_SPACE_ENCODER));
}

kvloft::Placed place(const ResidentCache &cache, kvloft::Sequence &sequence, uint32_t space, size_t first,
                     Numbers pages) {
    return cache.publish_pages(sequence, first, pages, {1, 0, {}, space});
}

kvloft::Evicted evict(const ResidentCache &cache, uint32_t space, uint64_t bytes, uint64_t max_bytes = 0,
                      uint32_t flags = 0) {
    auto evicted = cache.evict_pages(bytes, 32, {max_bytes, 0, 0, flags, {}, space});
    std::sort(evicted.pages.begin(), evicted.pages.end());
    return evicted;
}

uint32_t store_in(const kvloft::Cache &cache, const kvloft::Sequence &sequence, uint32_t space,
                  size_t block) {
    const uint32_t bytes[] = {space, uint32_t(block)};
    return cache.publish(sequence, block, bytes, sizeof bytes, {{space, 0}, 0, {}});
}

size_t matched(const kvloft::Cache &cache, std::string_view blocks) {
    return cache.match(cache.sequence(prompt(blocks))).n_tokens / block_tokens;
}

// Six blocks, with entries after the third and the sixth.
void publish_two_entries(const ResidentCache &cache) {
    auto sequence = cache.sequence(prompt("abcdef"));
    CHECK(place(cache, sequence, kv, 0, {0, 1, 2, 3, 4, 5}).n_stored == 6);
    CHECK(place(cache, sequence, window, 0, {10, 11, 12, 13, 14, 15}).n_stored == 6);
    CHECK(place(cache, sequence, recurrent, 2, {2}).n_stored +
              place(cache, sequence, recurrent, 5, {5}).n_stored ==
          2);
}

// The spaces' longest are 8, 8 and 6 blocks. Only 3 suits them all.
void a_length_is_one_that_every_space_can_resume(const std::string &directory) {
    const auto store = kvloft::Store::connect(directory + "?size=16MiB");
    const auto stored = kvloft::Cache::open(identity(), hybrid().store(store));
    const ResidentCache paged(identity(), hybrid(), {});
    auto sequence = paged.sequence(prompt("abcdefgh"));
    CHECK(place(paged, sequence, recurrent, 2, {0}).n_refused == 1);
    CHECK(place(paged, sequence, kv, 0, {0, 1, 2, 3, 4, 5, 6, 7}).n_stored == 8);
    for (size_t block = 0; block < 8; block++) store_in(stored, sequence, kv, block);
    for (const uint32_t block : {1, 2, 5, 6, 7})
        store_in(stored, sequence, window, block), (void)place(paged, sequence, window, block, {block});
    for (const uint32_t block : {2, 5})
        store_in(stored, sequence, recurrent, block), (void)place(paged, sequence, recurrent, block, {block});

    for (const kvloft::Cache *cache : {&stored, static_cast<const kvloft::Cache *>(&paged)}) {
        auto other = cache->sequence(prompt("abcdefgXYZ"));
        auto lease = cache->acquire(other);
        CHECK(lease.tokens() == 12 && lease.match().paged_tokens == 28);
        CHECK(lease.match().stop == KVLOFT_STOP_NO_CHECKPOINT && matched(*cache, "ab") == 0);
        if (cache == &stored) {
            for (const auto &[space, first_part, first_block, count] :
                 {std::array<uint32_t, 4>{kv, 0, 0, 3}, {window, 3, 1, 2}, {recurrent, 5, 2, 1}}) {
                const auto parts = lease.parts_of(space);
                CHECK(parts.first_part == first_part && parts.first_block == first_block &&
                      parts.n_parts == count);
                const uint32_t bytes[] = {space, first_block};
                CHECK(memcmp(lease.borrow(first_part).data(), bytes, sizeof bytes) == 0);
            }
        }
        lease.consume(other);
        if (cache == &paged)
            CHECK((other.pages(window) == Numbers{none, 1, 2} &&
                   other.pages(recurrent) == Numbers{none, none, 2}));
        // Checkpoints go at the interval, where the prompts branch, and at the last boundary.
        Numbers places;
        for (size_t at = 12; at < 40; places.push_back(at = other.state().valid_tokens))
            other.advance(KVLOFT_STEP_PREFILL, at, other.state().next_checkpoint - at);
        CHECK((places == Numbers{16, 28, 32, 40}));
    }
    // One lost part takes the whole entry, in the store too.
    stored.acquire(sequence).reject(3);
    CHECK(!stored.acquire(sequence) && stored.stats().leased_bytes == 0);
}

void an_entry_is_evicted_whole() {
    const ResidentCache cache(identity(), hybrid(), {});
    publish_two_entries(cache);
    CHECK((evict(cache, window, 0).pages == Numbers{10, 13} && cache.stats().resident_bytes == 2640));
    CHECK(evict(cache, kv, 1, 200).outcome == KVLOFT_EVICT_SHORT && matched(cache, "abcdef") == 6);
    CHECK(evict(cache, kv, 1, 0, KVLOFT_EVICT_DRY_RUN).objects == 3 && matched(cache, "abcdef") == 6);
    CHECK((evict(cache, kv, 1).pages == Numbers{3, 4, 5} && matched(cache, "abcdef") == 3));
    CHECK(
        (evict(cache, window, 0).pages == Numbers{14, 15} && evict(cache, recurrent, 0).pages == Numbers{5}));
    {
        const auto lease = cache.acquire(cache.sequence(prompt("abcd")));
        CHECK(cache.stats().leased_bytes == 1320);
        for (const uint32_t space : {kv, window, recurrent}) CHECK(evict(cache, space, 1).n_pages == 0);
    }
    CHECK(evict(cache, recurrent, 1).pages == Numbers{2} && cache.stats().purged_bytes == 320);
    CHECK(evict(cache, kv, 0).n_pages + evict(cache, window, 0).n_pages == 5 &&
          cache.stats().resident_bytes == 0);

    // A checkpoint in the middle can go alone, since the blocks still serve the later one.
    publish_two_entries(cache);
    CHECK(evict(cache, recurrent, 1).pages == Numbers{2} && evict(cache, kv, 0).n_pages == 0);
    CHECK(matched(cache, "abcdef") == 6 && matched(cache, "abcde") == 0);
}

void a_store_evicts_checkpoints_before_their_blocks(const std::string &directory) {
    const auto store = kvloft::Store::connect(directory + "?size=1MiB&objects=100");
    const auto cache = kvloft::Cache::open(identity(), hybrid().store(store));
    const std::vector<char> bytes(20 * KIB, 1);
    const std::string letters = "abcdefghijklmnopqrstuvwxyz";
    for (const char letter : letters)
        for (const uint32_t space : {kv, window, recurrent})
            cache.publish(cache.sequence(prompt({&letter, 1})), 0, bytes.data(), bytes.size(),
                          {{space, 0}, 0, {}});
    size_t whole = 0;
    for (const char letter : letters) whole += matched(cache, {&letter, 1});
    const size_t left_over = store.stats().objects - 3 * whole;
    CHECK(whole > 5 && whole < letters.size() && (left_over == 0 || left_over == 2));

    // One long chat makes room among its own old checkpoints.
    const std::vector<char> checkpoint(200 * KIB, 2);
    const auto chat = cache.sequence(prompt(letters));
    for (size_t block = 0; block < letters.size(); block++) {
        store_in(cache, chat, kv, block), store_in(cache, chat, window, block);
        cache.publish(chat, block, checkpoint.data(), checkpoint.size(), {{recurrent, 0}, 0, {}});
    }
    CHECK(matched(cache, letters) == letters.size());
}

void a_recurrent_model_needs_no_paged_space() {
    const ResidentCache cache(identity(), options().space(Space(KVLOFT_SPACE_RECURRENT)),
                              kvloft::ResidentOptions(4));
    {
        auto sequence = cache.sequence(prompt("abcdef"));
        CHECK(place(cache, sequence, 0, 1, {3}).n_stored + place(cache, sequence, 0, 5, {1}).n_stored == 2);
        THROWS(sequence.trim(8), INVALID, "was not captured at 8");
    }
    const auto found = cache.match(cache.sequence(prompt("abcdX")));
    CHECK(found.n_tokens == 8 && found.paged_tokens == 16 && found.stop == KVLOFT_STOP_NO_CHECKPOINT);
    CHECK((evict(cache, 0, 2).pages == Numbers{1, 3} &&
           cache.match(cache.sequence(prompt("abcdX"))).paged_tokens == 0));
}

void state_that_was_not_captured_is_refused() {
    const ResidentCache cache(identity(), hybrid(), {});
    auto sequence = cache.sequence(prompt("abcdefgh"));
    sequence.advance(KVLOFT_STEP_PREFILL, 0, 8, KVLOFT_STEP_CAPTURED);
    const auto at_eight = sequence.state(recurrent);
    sequence.advance(KVLOFT_STEP_PREFILL, 8, 10);
    CHECK(sequence.state(recurrent).generation > at_eight.generation &&
          sequence.state(recurrent).last_boundary == 8);
    THROWS(sequence.advance(KVLOFT_STEP_DECODE, 19, 1), INVALID, "valid only up to 18");
    THROWS(place(cache, sequence, kv, 0, {0, 1, 2, 3, 4}), INVALID, "valid only up to 18");
    CHECK(place(cache, sequence, kv, 0, {0, 1, 2, 3}).n_stored == 4);
    THROWS(place(cache, sequence, recurrent, 3, {0}), INVALID, "was not captured at 16");
    THROWS(sequence.trim(12), INVALID, "it can go back to 8");
    auto fork = sequence.fork();
    fork.trim(8);
    CHECK(memcmp(&at_eight.provenance, fork.state().provenance.bytes, 32) == 0 && fork.pages().size() == 2);

    // The sequence lets go of the window's pages as it moves on.
    CHECK(place(cache, sequence, window, 0, {0, 1, 2, 3}).n_stored == 4);
    sequence.advance(KVLOFT_STEP_PREFILL, 18, 6);
    CHECK((place(cache, sequence, kv, 4, {4, 5}).n_stored == 2 &&
           evict(cache, window, 0).pages == Numbers{0, 1}));
    THROWS(sequence.trim(8), INVALID, "the window of space 1 at 8 tokens is gone");
    THROWS(place(cache, sequence, window, 0, {0}), INVALID, "the window of space 1 only at 8");
}

void a_whole_sequence_is_adopted() {
    const ResidentCache cache(identity(), options().space(Space(KVLOFT_SPACE_RING).not_cacheable()),
                              kvloft::ResidentOptions(4));
    auto whole = cache.sequence(prompt("ab")), longer = cache.sequence(prompt("ab")),
         other = cache.sequence(prompt("abc"));
    longer.append(Numbers{7, 7});
    THROWS(cache.adopt(whole), INVALID, "has no state");
    whole.advance(KVLOFT_STEP_PREFILL, 0, 9, KVLOFT_STEP_TAINTED);
    THROWS(place(cache, whole, 0, 1, {0}), UNSUPPORTED, "cannot be cached by prefix");
    CHECK(cache.match(longer).stop == KVLOFT_STOP_NOT_CACHEABLE);

    auto lease = cache.adopt(whole, Numbers{2}, Numbers{0});
    CHECK(lease.tokens() == 9 && cache.stats().pinned_bytes == 1);
    THROWS(cache.adopt(whole, Numbers{2}, Numbers{0}), INVALID, "page 2 holds another");
    THROWS(lease.consume(other), INVALID, "not the sequence's");
    lease.consume(longer);
    CHECK(longer.state().valid_tokens == 9 && longer.state().tainted && cache.stats().resident_bytes == 0);

    const auto forgotten = cache.adopt(whole, Numbers{3}, Numbers{0}, 1ms);
    await([&] { return evict(cache, 0, 0).pages == Numbers{3}; });
}

void encoder_outputs_are_keyed_by_their_media(const std::string &directory) {
    const auto cache =
        kvloft::Cache::open(identity(), hybrid().store(kvloft::Store::connect(directory + "?size=16MiB")));
    const kvloft::Digest cat{{1}}, dog{{2}};
    const auto one = cache.sequence(prompt("ab")), other = cache.sequence(prompt("xyz"));
    CHECK(cache.publish_media(one, cat, "cat", 3, {{encoder, 0}, 0, {}}) == KVLOFT_PUBLISH_STORED);
    const auto lease = cache.acquire_media(other, encoder, cat);
    CHECK(lease.match().stop == KVLOFT_STOP_COMPLETE && memcmp(lease.borrow(0).data(), "cat", 3) == 0);
    CHECK(!cache.acquire_media(other, encoder, dog) && matched(cache, "ab") == 0);
    CHECK(!cache.acquire_media(cache.sequence(prompt("ab"), kvloft::Scope().salt("red")), encoder, cat));
    THROWS(store_in(cache, one, encoder, 0), INVALID, "have no blocks");
}

void bad_spaces_are_named() {
    const auto open = [](const Space &space) {
        return ResidentCache(identity(), options().space(space), kvloft::ResidentOptions(4));
    };
    THROWS(open(Space(9)), INVALID, "kind is 9");
    THROWS(open(Space(KVLOFT_SPACE_WINDOW)), INVALID, "space 0: window_tokens is 0");
    THROWS(open(Space(KVLOFT_SPACE_WINDOW).window_tokens(UINT32_MAX)), LIMIT, "the window of space 0");
    THROWS(open(Space(KVLOFT_SPACE_RING).checkpoint_interval(6)), INVALID, "no multiple");
    THROWS(open(Space(KVLOFT_SPACE_ENCODER)), INVALID, "no space for the state of tokens");
    auto many = options();
    for (int space = 0; space < 17; space++) many.space(Space(KVLOFT_SPACE_PAGED));
    THROWS(ResidentCache(identity(), many, kvloft::ResidentOptions(4)), LIMIT, "17 spaces");
}

}  // namespace

int main(int, char **argv) {
    const std::string memory = argv[1], disk = argv[2];
    a_length_is_one_that_every_space_can_resume(memory + "/lengths");
    an_entry_is_evicted_whole();
    a_store_evicts_checkpoints_before_their_blocks(memory + "/groups");
    a_recurrent_model_needs_no_paged_space();
    state_that_was_not_captured_is_refused();
    a_whole_sequence_is_adopted();
    encoder_outputs_are_keyed_by_their_media(disk + "/media");
    bad_spaces_are_named();
}
