// Few descriptors, and little memory: an error that names the cause, and a handle that goes on working.
#include "aftermath.h"
#include "resident.h"

#include <malloc.h>
#include <sys/resource.h>

namespace {

void limit(int resource, rlim_t most) {
    rlimit limits;
    CHECK(getrlimit(resource, &limits) == 0);
    limits.rlim_cur = std::min(most, limits.rlim_max);
    CHECK(setrlimit(resource, &limits) == 0);
}

// The process may grow by 8 MiB from here.
void leave_little_memory() { limit(RLIMIT_AS, own_status("VmSize:") * KIB + 8 * MIB); }

void descriptors_run_out(const std::string &memory, const std::string &disk) {
    const std::string url = memory + "/few?size=1M;" + disk + "/few?size=1M";
    const int before = open_descriptors();
    kvloft_store *store = nullptr;
    for (int most = 0; !store; most++) {
        limit(RLIMIT_NOFILE, most);
        if (kvloft_store_connect(url.c_str(), nullptr, &store) != KVLOFT_OK)
            CHECK(!store && strstr(kvloft_last_error(), "Too many open files"));
        limit(RLIMIT_NOFILE, RLIM_INFINITY);
        CHECK(store || open_descriptors() == before);
    }
    limit(RLIMIT_NOFILE, 0);
    CHECK(put_seeded(store, "a", 100 * KIB, 1) == KVLOFT_ITEM_DONE);
    OK(kvloft_store_flush(store, 0));
    CHECK(get_seeded(store, "a", 100 * KIB, 1) == KVLOFT_ITEM_DONE && tier_stats(store, 1).objects == 1);
    int event;
    FAILS(kvloft_store_event_fd(store, &event), IO, "Too many open files");
    OK(kvloft_store_close(store, 0));
}

void a_store_runs_out_of_memory(const std::string &memory, const std::string &disk) {
    const auto store =
        kvloft::Store::connect(disk + "/little?size=40M", kvloft::StoreOptions().copy_threads(1));
    CHECK(put_seeded(store.handle(), "large", 32 * MIB, 1) == KVLOFT_ITEM_DONE);
    kvloft::Item large("large"), room("room", nullptr, 20 * MIB);
    std::vector<kvloft::Item> many(1 << 18, large);
    leave_little_memory();

    THROWS(kvloft::Store::connect(memory + "/little?size=64M"), NO_SPACE, "memory");
    THROWS(store.borrow(large), NO_SPACE, "memory");
    THROWS(store.exists(many), NO_SPACE, "memory");
    THROWS(store.reserve(room), NO_SPACE, "memory");
    CHECK(put_seeded(store.handle(), "small", 100, 2) == KVLOFT_ITEM_DONE && store.stats().pinned_bytes == 0);
    CHECK(get_seeded(store.handle(), "small", 100, 2) == KVLOFT_ITEM_DONE);

    // Not even a thread's stack fits.
    limit(RLIMIT_AS, own_status("VmSize:") * KIB + MIB);
    THROWS(store.submit_exists({&large, 1}), IO, "start a thread");
}

void a_cache_runs_out_of_memory(const std::string &, const std::string &) {
    const kvloft::ResidentCache cache(identity(), options(), kvloft::ResidentOptions(32, 100));
    const Numbers tokens(1 << 24);
    auto sequence = cache.sequence(prompt("a"));
    leave_little_memory();

    THROWS(kvloft::ResidentCache(identity(), options(), kvloft::ResidentOptions(1 << 24, 100)), NO_SPACE, "");
    THROWS(cache.sequence(tokens), NO_SPACE, "memory");
    THROWS(sequence.append(tokens), NO_SPACE, "memory");
    CHECK(publish(cache, "a", {1}).n_stored == 1 && cache.match(sequence).n_tokens == block_tokens);
}

void a_router_runs_out_of_memory(const std::string &, const std::string &) {
    const auto filter = kvloft::Filter::open(1 << 22);
    const auto snapshot = filter.snapshot();
    const auto replica = kvloft::Replica::open(block_tokens);
    const auto index = kvloft::Index::open(block_tokens);
    std::vector<uint64_t> ids(1 << 20);
    std::iota(ids.begin(), ids.end(), 0);
    index.insert(1, std::nullopt, ids, kvloft::Prompt::of_hashes(ids));
    leave_little_memory();

    THROWS(kvloft::Filter::open(1 << 22), NO_SPACE, "allocate");
    THROWS(filter.snapshot(), NO_SPACE, "memory");
    THROWS(replica.apply(0, snapshot), NO_SPACE, "memory");
    THROWS(index.dump(), NO_SPACE, "memory");
    CHECK(index.stats().device_blocks == ids.size() && !filter.heartbeat().empty());
}

}  // namespace

int main(int argc, char **argv) {
    CHECK(argc == 3);
    for (const auto test : {descriptors_run_out, a_store_runs_out_of_memory, a_cache_runs_out_of_memory,
                            a_router_runs_out_of_memory}) {
        const pid_t child = fork();
        if (child == 0) {
            // Or the heap could keep, and hand out again, large blocks that were freed before the limit.
            CHECK(mallopt(M_MMAP_THRESHOLD, 128 * KIB));
            test(argv[1], argv[2]);
            _exit(0);
        }
        expect_success(child);
    }
}
