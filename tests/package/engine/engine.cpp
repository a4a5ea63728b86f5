// The main job: resumes what it can of a prompt, publishes the rest, and prints how many tokens it resumed.
#include <cstdio>
#include <kvloft/kvloft.hpp>

int main(int, char **argv) {
    const auto cache =
        kvloft::Cache::open(kvloft::Identity().add("weights", "test"),
                            kvloft::CacheOptions().block_tokens(4).store(kvloft::Store::connect(argv[1])));
    const auto sequence = cache.sequence(std::vector<int32_t>{1, 2, 3, 4, 5, 6, 7, 8, 9});
    const auto lease = cache.acquire(sequence);
    for (uint8_t block = 0; block < 2; block++) {
        const std::vector<uint8_t> state(5000, block);
        if (block >= lease.tokens() / 4) {
            cache.publish(sequence, block, state.data(), state.size());
        } else {
            const auto resumed = lease.borrow(block);
            if (!std::equal(state.begin(), state.end(), resumed.bytes().begin(), resumed.bytes().end()))
                return 1;
        }
    }
    std::printf("%zu\n", size_t{lease.tokens()});
}
