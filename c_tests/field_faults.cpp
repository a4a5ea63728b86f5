// Faults that other caches have had in the field, where no other test meets them. docs/field-faults.md lists
// all.
#include "../tests/faults/aftermath.h"
#include "resident.h"

#include <set>

namespace {

using namespace kvloft;

void no_two_identities_run_together() {
    const auto of = [](const Identity &fields, const CacheOptions &given = options()) {
        return ResidentCache(fields, given, ResidentOptions(1)).identity();
    };
    const std::set<IdentityDigest> all = {
        of(identity()),
        of(identity(), options().shards(2)),
        of(identity().add("stage", 0)),
        of(identity().add("stage", 1)),
        of(identity().add("ab", "c")),
        of(identity().add("a", "bc")),
        of(identity().add("a", "").add("b", "c")),
    };
    CHECK(all.size() == 7);
}

void no_two_scopes_run_together() {
    const ResidentCache cache(identity(), options(), ResidentOptions(16));
    const Digest one{{1}};
    Digest other = one;
    other.bytes[31] = 1;
    const std::string_view bytes(reinterpret_cast<const char *>(one.bytes), sizeof one);
    const Scope scopes[] = {
        Scope(),
        Scope().salt(bytes),
        Scope().salt("red"),
        Scope().adapter(one, 1).adapter_name("red"),
        Scope().adapter(other, 1).adapter_name("red"),
        Scope().media(one, 0, 2),
        Scope().media(other, 0, 2),
        Scope().media(one, 1, 2),
        Scope().media(one, 0, 3),
    };
    uint32_t page = 0;
    for (const Scope &scope : scopes) CHECK(publish(cache, "a", {page++}, {}, scope).n_stored == 1);
    const Numbers tokens = prompt("a");
    CHECK(Prompt(tokens).lora("red").hashes(block_tokens) != Prompt(tokens).salt("red").hashes(block_tokens));
}

void a_salt_holds_in_every_tier_and_event(const std::string &fast, const std::string &slow) {
    const auto store = Store::connect(fast + ";" + slow);
    char bytes[64] = "red's state";
    const kvloft_tensor tensor{store.register_region(bytes, sizeof bytes), 0};
    const Pool pool(store, KVLOFT_ORDER_CONTIGUOUS, {&tensor, 1}, {1, 1, 1, sizeof bytes});
    const ResidentCache engine(identity(), options().store(store),
                               ResidentOptions(pool).offload(KVLOFT_OFFLOAD_WRITE_THROUGH).events());
    CHECK(publish(engine, "a", {0}, {}, Scope().salt("red")).n_stored == 1);
    store.flush();
    const auto index = Index::open(block_tokens);
    index.apply(1, engine.take_batch());
    const Numbers tokens = prompt("a");
    for (const std::string salt : {"red", "blue", ""}) {
        const size_t blocks = salt == "red";
        CHECK(resident(engine, "a", Scope().salt(salt)) == blocks);
        CHECK(index.query(Prompt(tokens).salt(salt)).size() == blocks);
        for (const auto &url : {fast, slow}) {
            const auto tier = Cache::open(identity(), options().store(Store::connect(url)));
            CHECK(tier.acquire(tier.sequence(tokens, Scope().salt(salt))).parts() == blocks);
        }
    }
}

void a_leased_hit_is_read_whatever_others_evict(const std::string &url) {
    const auto cache = Cache::open(identity(), options().store(Store::connect(url)));
    const auto leased = cache.sequence(prompt("ab")), matched = cache.sequence(prompt("xy"));
    for (const Sequence *sequence : {&leased, &matched})
        for (const size_t block : {0, 1}) cache.publish(*sequence, block, &block, sizeof block, {{}, -1, {}});
    const auto lease = cache.acquire(leased);
    CHECK(lease.parts() == 2 && cache.match(matched).n_tokens == 2 * block_tokens);

    const auto other = Store::connect(url);
    for (int at = 0; at < 100; at++) put_seeded(other.handle(), std::to_string(at).c_str(), 64 * KIB, at);
    CHECK(!cache.acquire(matched));
    for (const size_t block : {0, 1}) CHECK(memcmp(lease.borrow(block).data(), &block, sizeof block) == 0);
}

void one_budget_holds_for_all_processes_and_restarts(const std::string &directory) {
    const std::string url = directory + "?size=4MiB";
    constexpr size_t size = 100 * KIB;
    for (int run = 0; run < 2; run++) {
        pid_t ranks[8];
        for (pid_t &rank : ranks) {
            if ((rank = fork()) != 0) continue;
            const auto store = Store::connect(url);
            for (int at = 0; at < 20; at++) {
                const std::string name = std::to_string(getpid()) + "/" + std::to_string(at);
                CHECK(put_seeded(store.handle(), name.c_str(), size, at) == KVLOFT_ITEM_DONE);
                CHECK(bytes_on_device(directory.c_str()) <= 4 * MIB);
            }
            _exit(0);
        }
        for (const pid_t rank : ranks) expect_success(rank);
        // A newcomer sees what all of them stored and wrote.
        const auto stats = Store::connect(directory).stats();
        CHECK(stats.budget_bytes == 4 * MIB && stats.written_bytes == (run + 1) * 8 * 20 * size);
        CHECK(stats.object_bytes > 3 * MIB && stats.object_bytes + stats.free_bytes == stats.capacity_bytes);
    }
}

void a_counted_block_stays_until_its_last_copy_goes() {
    const auto index = Index::open(IndexOptions(block_tokens).count_copies());
    const uint64_t ids[] = {1, 2, 3};
    const auto held = [&] { return index.query(Prompt::of_hashes(ids)).at(0).device_blocks; };
    index.insert(1, {}, ids, Prompt::of_hashes(ids));
    index.insert(1, ids[0], {ids + 1, 1}, Prompt::of_hashes({ids + 1, 1}));
    index.remove(1, {ids + 1, 1});
    CHECK(held() == 3);
    index.remove(1, {ids + 1, 1});
    CHECK(held() == 1);
}

}  // namespace

int main(int, char **argv) {
    const std::string memory = argv[1], disk = argv[2];
    one_budget_holds_for_all_processes_and_restarts(memory + "/budget");
    one_budget_holds_for_all_processes_and_restarts(disk + "/budget");
    no_two_identities_run_together();
    no_two_scopes_run_together();
    a_salt_holds_in_every_tier_and_event(memory + "/fast?size=1M", disk + "/slow?size=1M");
    a_leased_hit_is_read_whatever_others_evict(memory + "/leased?size=1M");
    a_counted_block_stays_until_its_last_copy_goes();
}
