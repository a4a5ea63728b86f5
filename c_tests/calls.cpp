// The fuzzer's sequences of calls, from fixed seeds. Here the sanitizers watch them, and count the heap's
// leaks.
#include "../fuzz/calls/calls.hpp"

int main(int, char **argv) {
    const std::string directory = std::string(argv[1]) + "/calls";
    int32_t hits = 0;
    for (uint64_t seed = 0; seed < 60; seed++) {
        const calls::Bytes input = calls::seeded(2000, seed);
        hits += calls::run({input.data(), input.size()}, directory);
        remove_tree(directory.c_str());
    }
    CHECK(hits > 1000);
}
