// Turns bytes into arguments. Most are good, and a few are spoiled in ways that the header allows a call to
// see.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <utility>
#include <vector>

#include "../../c_tests/harness.h"

namespace calls {

using Numbers = std::vector<uint32_t>;
using Bytes = std::vector<uint8_t>;

inline Bytes seeded(size_t size, uint64_t seed) {
    Bytes bytes(size);
    return fill(bytes.data(), size, seed), bytes;
}

// Stands for the first `count` of the numbers.
inline uint64_t seed_of(const Numbers &numbers, size_t count, uint64_t seed) {
    CHECK(count <= numbers.size());
    for (size_t at = 0; at < count; at++) seed = next_random(&seed) + numbers[at];
    return seed;
}

class Input {
public:
    Input(const uint8_t *bytes, size_t size) : next_(bytes), end_(bytes + size) {}

    bool is_spent() const { return next_ == end_; }
    uint32_t below(size_t count) { return (is_spent() ? 0 : *next_++) % count; }
    bool coin() { return below(2); }

    template <class Slots>
    auto &one_of(Slots &slots) {
        return slots[below(std::size(slots))];
    }

    // Chooses which of the next call's arguments is spoiled, if any.
    void begin() {
        const uint32_t byte = below(256);
        countdown_ = byte < 216 ? -1 : byte % 20, is_spoiled_ = false;
    }
    void spoil_nothing() { countdown_ = -1, is_spoiled_ = false; }
    bool spoils() { return countdown_-- == 0 && (is_spoiled_ = true); }
    bool is_spoiled() const { return is_spoiled_; }

    // For a number that is no promise about the caller's memory.
    template <class T>
    T number(T good) {
        constexpr T most = std::numeric_limits<T>::max();
        const T odd[] = {0, 1, T(good + 1), T(good - 1), 255, most / 2, most / 2 + 1, most - 1, most};
        return spoils() ? one_of(odd) : good;
    }

    template <class T>
    T *pointer(T *good) {
        return spoils() ? nullptr : good;
    }

    template <class T>
    uint32_t size_of() {
        const uint32_t impossible[] = {0, sizeof(T) - 1, 1 << 20};
        return spoils() ? one_of(impossible) : sizeof(T);
    }

    template <class T>
    T blank() {
        T value{};
        return value.struct_size = size_of<T>(), value;
    }

    // A call may fail if it was spoiled, or in one of the ways named. It never panics or finds damage.
    bool works(kvloft_status status, std::initializer_list<kvloft_status> excuses = {}) {
        if (status == KVLOFT_OK) return true;
        CHECK(status > 0 && status < KVLOFT_ERROR_INTERNAL && *kvloft_last_error());
        CHECK(status != KVLOFT_ERROR_DAMAGED && status != KVLOFT_ERROR_IO);
        CHECK(is_spoiled_ || std::count(excuses.begin(), excuses.end(), status));
        return false;
    }

    // Makes a call that takes `out_op`: it blocks, is submitted, or is submitted and cancelled.
    template <class Call>
    kvloft_status await(Call call) {
        const uint32_t way = below(8);
        kvloft_op *op = nullptr;
        const kvloft_status status = call(way < 6 ? nullptr : &op);
        if (!op) return status;
        OK(status);
        if (way == 7) OK(kvloft_op_cancel(op));
        const kvloft_status result = finish(op).status;
        is_spoiled_ |= way == 7 && result == KVLOFT_ERROR_CANCELLED;
        return result;
    }

    // How many reads have been compared with what was written.
    int32_t hits = 0;

    void check_hit(const void *data, size_t size, size_t expected_size, uint64_t seed) {
        CHECK(size == expected_size && holds(data, size, seed));
        hits++;
    }

private:
    const uint8_t *next_, *end_;
    int countdown_ = -1;
    bool is_spoiled_ = false;
};

}  // namespace calls
