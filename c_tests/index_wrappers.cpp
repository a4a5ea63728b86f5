// The C++ wrappers of the index and the filter.
#include <kvloft/kvloft.hpp>
#include <numeric>

#include "harness.h"

namespace {

template <class Call>
bool throws(kvloft_status status, Call call) {
    try {
        call();
    } catch (const kvloft::Error &error) {
        return error.status() == status;
    }
    return false;
}

const std::vector<int32_t> kTokens{1, 2, 3, 4, 5, 6, 7, 8, 9};
const std::vector<uint64_t> kIds{10, 11};

void prompts_hash_as_dynamos_do() {
    using kvloft::Prompt;
    CHECK(Prompt(kTokens).lora("adapter-a").hashes(4)[1] == 5698110331184095209u);
    CHECK(Prompt(kTokens).salt("tenant-a").chain_hashes(4)[1] == 1076233986426276607u);
    CHECK(Prompt(kTokens).eagle().hashes(4)[0] == 1914873892905420881u);
    const kvloft_block_media media[] = {{0, kvloft::media_hash("0000000000000009" + std::string(48, 'f'))},
                                        {0, 7}};
    CHECK(Prompt(kTokens).media(media).hashes(4)[0] == 1313351638621215252u);
    CHECK(throws(KVLOFT_ERROR_INVALID, [] { Prompt(kTokens).salt(std::string("a\0b", 3)).hashes(4); }));
}

void an_index_routes_and_reloads() {
    auto options = kvloft::IndexOptions(4).count_copies().max_bytes(8 * MIB);
    auto index = kvloft::Index::open(options);
    auto hashes = kvloft::Prompt(kTokens).hashes(4);
    for (uint64_t id = 0; id < 100; id++)
        index.insert(id, std::nullopt, kIds, kvloft::Prompt::of_hashes(hashes));
    index.insert(7, std::nullopt, kIds, kvloft::Tokens(kTokens.data(), 8));
    for (uint64_t id = 0; id < 100; id++) index.remove(id, {&kIds[1], 1});
    index.clear(0);
    index.clear(1, kvloft::IndexTier::host);
    index.remove_worker(2);

    index = kvloft::Index::load(options, index.dump());
    auto overlaps = index.query(kTokens);
    CHECK(overlaps.size() == 98 && index.stats(7).device_blocks == 2);
    const kvloft::Candidate candidates[] = {{6, 0, 0, 0, 0}, {7, 0, 0, 0, 0}};
    CHECK(index.route(kTokens, candidates).overlap.worker_id == 7);
    CHECK(kvloft::select_worker(overlaps, kTokens.size(), 4, candidates).candidate == 1);
    CHECK(throws(KVLOFT_ERROR_MISMATCH, [&] { kvloft::Index::load(16, index.dump()); }));

    const uint8_t no_events[] = {0x92, 0x00, 0x90};
    CHECK(index.apply(7, 3, no_events).outcome == KVLOFT_OUTCOME_GAP);
    CHECK(index.restart(7, 3, no_events).next_sequence == 4 && index.stats(7).device_blocks == 0);
    CHECK(index.apply(7, no_events).next_sequence == 4);
}

void a_lane_recovers_from_a_gap() {
    auto filter = kvloft::Filter::open(100);
    auto index = kvloft::Index::open(kvloft::IndexOptions(4).filter(filter));
    auto replica = kvloft::Replica::open(4);
    CHECK(replica.apply(3, filter.snapshot()) && replica.apply(3, filter.delta()));
    index.insert(1, std::nullopt, kIds, kvloft::Tokens(kTokens.data(), 8));
    CHECK(!filter.delta().empty() && !replica.apply(3, filter.heartbeat()));
    CHECK(!replica.query(kTokens).is_online(3));
    CHECK(replica.apply(3, filter.snapshot()) && replica.query(kTokens).blocks[3] == 2);
    replica.retire(3);
    CHECK(replica.query(kTokens).blocks[3] == 0);

    std::vector<uint64_t> keys(200);
    std::iota(keys.begin(), keys.end(), 0);
    size_t fitted = filter.insert(keys);
    CHECK(fitted >= 100 && fitted < keys.size());
    CHECK(throws(KVLOFT_ERROR_INVALID, [&] { filter.remove(keys); }));
}

}  // namespace

int main() {
    prompts_hash_as_dynamos_do();
    an_index_routes_and_reloads();
    a_lane_recovers_from_a_gap();
}
