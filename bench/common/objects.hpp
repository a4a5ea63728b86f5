// Objects for the benchmarks of stores: their memory and their names.
#ifndef KVLOFT_BENCH_OBJECTS_HPP
#define KVLOFT_BENCH_OBJECTS_HPP

#include <sys/mman.h>

#include <cstring>
#include <kvloft/kvloft.hpp>
#include <random>

#include "bench.hpp"

namespace bench {

constexpr size_t KiB = 1 << 10, MiB = 1 << 20, GiB = 1 << 30;

// Random bytes, with their pages faulted in.
class Buffer {
public:
    explicit Buffer(size_t size) : size_(size) {
        void *data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(data != MAP_FAILED, "no memory for a buffer");
        madvise(data, size, MADV_HUGEPAGE);
        data_ = static_cast<char *>(data);
        uint64_t word = std::random_device()();
        for (size_t at = 0; at + 8 <= size; at += 8)
            std::memcpy(data_ + at, &(word = word * 6364136223846793005 + 1), 8);
    }
    Buffer(const Buffer &) = delete;
    ~Buffer() { munmap(data_, size_); }
    char *data() const { return data_; }
    size_t size() const { return size_; }

private:
    char *data_;
    size_t size_;
};

// Names that no earlier call gave, as long as the cache's own.
inline std::vector<std::string> fresh_names(size_t count) {
    static std::mt19937_64 random(std::random_device{}());
    std::vector<std::string> names;
    for (size_t index = 0; index < count; index++) {
        char key[33];
        std::snprintf(key, sizeof key, "%016llx%016zx", static_cast<unsigned long long>(random()), index);
        names.push_back("kv1-" + std::string(32, 'a') + "-" + std::string(32, 'b') + "-" + key +
                        "-0-0-block-clean");
    }
    return names;
}

// An item for each name, over consecutive pieces of `memory`.
inline std::vector<kvloft::Item> items_for(const std::vector<std::string> &names, char *memory, size_t size) {
    std::vector<kvloft::Item> items;
    for (const auto &name : names) items.emplace_back(name.c_str(), memory + items.size() * size, size);
    return items;
}

// Times `call`, one of kvloft_store_batch_*, on the items in batches. Every item must be done.
inline double time_batches(decltype(&kvloft_store_batch_get) call, const kvloft::Store &store,
                           std::vector<kvloft::Item> &items, size_t batch) {
    const double time = seconds([&] {
        for (size_t at = 0; at < items.size(); at += batch)
            kvloft::check(call(store.handle(), &items[at], std::min(batch, items.size() - at),
                               sizeof items[0], 0, nullptr));
    });
    for (const auto &item : items)
        require(item.done(), "an item's outcome is " + std::to_string(item.outcome));
    return time;
}

}  // namespace bench

#endif
