// One run of a job at one size.
#ifndef KVLOFT_SCALING_TRIAL_HPP
#define KVLOFT_SCALING_TRIAL_HPP

#include <functional>
#include <kvloft/kvloft.hpp>
#include <numeric>

#include "../common/bench.hpp"

namespace scaling {

using namespace kvloft;
using bench::require;

constexpr std::chrono::minutes patience(10);

struct Trial {
    size_t n;
    // It is empty.
    std::string directory;
    std::string tool;
    // A job calls this once, with the part of it that counts.
    std::function<void(const std::function<void()> &)> measure;

    // Of a tier with room for so many small objects.
    std::string url(size_t objects, const char *name = "kv") const {
        return directory + "/" + name + "?size=" + std::to_string((1 << 20) + 5000 * objects) +
               "&objects=" + std::to_string(objects);
    }

    Store store(size_t objects) const {
        return Store::connect(url(objects), StoreOptions().timeout(patience));
    }
};

template <class T>
std::vector<T> numbered(size_t count, T first = 0) {
    std::vector<T> numbers(count);
    std::iota(numbers.begin(), numbers.end(), first);
    return numbers;
}

}  // namespace scaling

#endif
