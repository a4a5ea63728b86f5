// The C++ wrappers of snapshot, restore, demote and promote.
#include "resident.h"

using Bytes = std::vector<uint8_t>;

static kvloft::Sequence computed(const kvloft::Cache &cache, std::string_view blocks) {
    auto sequence = cache.sequence(prompt(blocks));
    sequence.advance(KVLOFT_STEP_PREFILL, 0, blocks.size() * block_tokens);
    return sequence;
}

static void opaque_state_moves_to_another_sequence(const kvloft::Cache &cache) {
    const auto sequence = computed(cache, "ab"), fresh = cache.sequence(prompt("abc")),
               other = cache.sequence(prompt("ax"));
    const Bytes state{1, 2, 3, 4, 5};
    const auto source = kvloft::SpaceState(cache, sequence).bytes(state.data(), state.size());
    const auto sizing = source.size();
    Bytes exported(sizing.size);
    source.snapshot(sizing, exported).wait();
    THROWS(source.restore(exported), INVALID, "read-only");

    Bytes back(kvloft::describe_export(exported).state_size);
    THROWS(kvloft::SpaceState(cache, other).bytes(back.data(), back.size()).restore(exported), MISMATCH,
           "other tokens");
    kvloft::SpaceState(cache, fresh).bytes(back.data(), back.size()).timeout(10s).restore(exported).wait();
    CHECK(back == state);
}

static void pages_are_demoted_and_promoted(const kvloft::Store &store, const kvloft::Cache &cache) {
    static float memory[4][32];
    std::fill_n(memory[1], 32, 0.5f);
    const std::vector<kvloft::Plane> planes{
        {0, {store.register_region(memory, sizeof memory), 0}, 128, 128, {}, KVLOFT_ELEMENT_F32}};
    const kvloft::Pool pool(store, planes, 4);
    const auto sequence = computed(cache, "ab");
    auto block = kvloft::SpaceState(cache, sequence).range(4, 8).pages(pool, Numbers{1});
    const auto sizing = block.size(KVLOFT_ENCODING_Q4);
    Bytes exported(sizing.size);
    block.demote(sizing, exported).wait();
    THROWS(block.demote(sizing, exported), STALE, "generation");
    block.pages(pool, Numbers{3}).promote(exported).wait();
    CHECK(exported.size() == KVLOFT_ENVELOPE_BYTES + 20 && memcmp(memory[1], memory[3], 128) == 0);
}

int main(int, char **argv) {
    const auto store = kvloft::Store::connect(argv[1] + std::string("?size=1M"));
    const auto cache = kvloft::Cache::open(identity(), options().store(store));
    opaque_state_moves_to_another_sequence(cache);
    pages_are_demoted_and_promoted(store, cache);
}
