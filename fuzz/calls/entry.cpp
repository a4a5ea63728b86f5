// What fuzz/src/calls.rs calls. A failed check is thrown, so that the fuzzer can report its input.
struct CheckFailed {};
#define CHECK_FAILED() throw CheckFailed()

#include "calls.hpp"

// Gives the count of hits, or -1 if a check failed.
extern "C" int32_t make_calls(const uint8_t *input, size_t size, const char *directory) {
    try {
        return calls::run({input, size}, directory);
    } catch (CheckFailed) {
        return -1;
    }
}
