// Snapshot, restore, demote and promote, against memcpy of the state's unencoded bytes.
// Operand: a directory on tmpfs, for the stores that the pools are registered with.
#include <sys/mman.h>

#include <cstring>
#include <kvloft/kvloft.hpp>
#include <numeric>
#include <random>
#include <thread>

#include "../common/bench.hpp"

namespace {

// Llama-3-8B: 32 layers of keys and values, with 8 heads of 128, in blocks of 16 tokens.
constexpr uint32_t block_tokens = 16, layers = 32, part_elements = block_tokens * 8 * 128;

struct Type {
    const char *name;
    uint32_t element, bytes;
};
constexpr Type opaque{"opaque", KVLOFT_ELEMENT_BYTES, 2}, f16{"f16", KVLOFT_ELEMENT_F16, 2},
    bf16{"bf16", KVLOFT_ELEMENT_BF16, 2}, f32{"f32", KVLOFT_ELEMENT_F32, 4};

// On huge pages where the kernel gives them, for both sides.
uint8_t *map(uint64_t size) {
    void *start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bench::require(start != MAP_FAILED, "mmap");
    madvise(start, size, MADV_HUGEPAGE);
    return static_cast<uint8_t *>(std::memset(start, 1, size));
}

// An element of either sign from 1/16 up to 16, as the upper bits of a float.
float value_at(uint64_t index) {
    const uint64_t random = (index + 1) * 0x9e3779b97f4a7c15 >> 53;
    const uint32_t bits = (random & 1024) << 21 | ((123 << 7) + (random & 1023)) << 16;
    float value;
    return std::memcpy(&value, &bits, 4), value;
}

void write_elements(uint8_t *state, uint64_t size, const Type &type) {
    for (uint64_t index = 0; index < size / type.bytes; index++) {
        const float value = value_at(index);
        uint32_t bits;
        std::memcpy(&bits, &value, 4);
        if (type.bytes == 4) reinterpret_cast<uint32_t *>(state)[index] = bits;
        else if (&type != &f16) reinterpret_cast<uint16_t *>(state)[index] = bits >> 16;
        else
            reinterpret_cast<uint16_t *>(state)[index] = (bits >> 16 & 0x8000) | ((bits >> 13) - (112 << 10));
    }
}

void require_elements(const uint8_t *state, uint64_t size, const Type &type, float bound) {
    bool is_right = true;
    for (uint64_t index = 0; index < size / type.bytes; index++) {
        const uint32_t half = reinterpret_cast<const uint16_t *>(state)[index];
        const uint32_t bits = type.bytes == 4 ? reinterpret_cast<const uint32_t *>(state)[index]
                              : &type != &f16 ? half << 16
                                              : (half & 0x8000) << 16 | ((half & 0x7fff) + (112 << 10)) << 13;
        float value;
        std::memcpy(&value, &bits, 4);
        is_right &= std::abs(value - value_at(index)) <= bound;
    }
    bench::require(is_right, "an import gave other elements than were exported");
}

void memcpy_on_threads(uint8_t *to, const uint8_t *from, uint64_t size, uint64_t count) {
    const auto copy = [=](uint64_t index) {
        const uint64_t start = size * index / count, end = size * (index + 1) / count;
        std::memcpy(to + start, from + start, end - start);
    };
    std::vector<std::thread> helpers;
    for (uint64_t index = 1; index < count; index++) helpers.emplace_back(copy, index);
    copy(0);
    for (auto &helper : helpers) helper.join();
}

struct Case {
    const Type &type;
    uint32_t encoding;
    uint64_t size;

    std::string name(bool exports) const {
        const char *const verbs[2][2] = {{"restore ", "snapshot "}, {"promote ", "demote "}};
        const char *const encodings[] = {"", " Q8", " Q4"};
        return verbs[encoding != 0][exports] + bench::size_name(size) + " " + type.name + encodings[encoding];
    }
};

// A sequence whose state is opaque bytes, or shuffled pages with a tensor for each layer's keys and values.
class Engine {
public:
    Engine(const std::string &directory, uint32_t copy_threads, const Case &what, uint8_t *state)
        : encoding_(what.encoding),
          pages_(what.size / (2 * layers * part_elements * what.type.bytes)),
          store_(kvloft::Store::connect(directory + "/store?size=1MiB",
                                        kvloft::StoreOptions().copy_threads(copy_threads))),
          cache_(kvloft::Cache::open(kvloft::Identity().add("weights", "bench"),
                                     kvloft::CacheOptions().block_tokens(block_tokens).store(store_))),
          sequence_(cache_.sequence(std::vector<uint32_t>(pages_.size() * block_tokens, 7))),
          space_(cache_, sequence_) {
        sequence_.advance(KVLOFT_STEP_PREFILL, 0, pages_.size() * block_tokens);
        space_.timeout(std::chrono::minutes(5));
        if (&what.type == &opaque) {
            space_.bytes(state, what.size);
            return;
        }
        std::iota(pages_.begin(), pages_.end(), 0);
        std::shuffle(pages_.begin(), pages_.end(), std::mt19937(1));
        const uint64_t region = store_.register_region(state, what.size);
        std::vector<kvloft_tensor> tensors;
        for (uint64_t layer = 0; layer < layers; layer++)
            tensors.push_back({region, what.size / layers * layer});
        const kvloft::Shape shape{static_cast<uint32_t>(pages_.size()), layers, 2,
                                  part_elements * what.type.bytes, what.type.element};
        pool_ = std::make_unique<kvloft::Pool>(store_, KVLOFT_ORDER_LAYER_PART_PAGE, tensors, shape);
        space_.pages(*pool_, pages_);
    }

    // Each is submitted and awaited, and an export's time includes its sizing.
    double export_seconds(kvloft::Span<uint8_t> buffer) const {
        return bench::seconds([&] {
            const auto sizing = space_.size(encoding_);
            (encoding_ ? space_.demote(sizing, buffer) : space_.snapshot(sizing, buffer)).wait();
        });
    }
    double import_seconds(kvloft::Span<uint8_t> buffer) const {
        return bench::seconds([&] { (encoding_ ? space_.promote(buffer) : space_.restore(buffer)).wait(); });
    }

private:
    uint32_t encoding_;
    std::vector<uint32_t> pages_;
    kvloft::Store store_;
    kvloft::Cache cache_;
    kvloft::Sequence sequence_;
    kvloft::SpaceState space_;
    std::unique_ptr<kvloft::Pool> pool_;
};

}  // namespace

int main(int argc, char **argv) {
    const bench::Flags flags(argc, argv);
    const std::vector<uint64_t> sizes{64 << 20, flags.quick ? 256u << 20 : 1u << 30};
    const uint64_t threads = std::clamp(std::thread::hardware_concurrency(), 1u, 4u);
    const kvloft::Span<uint8_t> buffer(map(sizes.back() + (2 << 20)), sizes.back() + KVLOFT_ENVELOPE_BYTES);
    uint8_t *const state = map(sizes.back()), *const copy = map(sizes.back());
    bench::Report report(flags);

    std::vector<Case> cases;
    for (const uint64_t size : sizes)
        for (const Type *type : {&opaque, &bf16}) cases.push_back({*type, KVLOFT_ENCODING_LOSSLESS, size});
    for (const uint64_t size : sizes)
        for (const Type *type : {&f16, &bf16, &f32})
            for (const uint32_t encoding : {KVLOFT_ENCODING_Q8, KVLOFT_ENCODING_Q4})
                cases.push_back({*type, encoding, size});

    for (const Case &what : cases) {
        if (!flags.wants(what.name(true)) && !flags.wants(what.name(false))) continue;
        const Engine shared(flags.operands.at(0), 0, what, state), lone(flags.operands.at(0), 1, what, state);
        write_elements(state, what.size, what.type);
        shared.export_seconds(buffer);
        std::memset(state, 0, what.size);
        shared.import_seconds(buffer);
        const float bounds[] = {0, 16.f / 254 + 1.f / 16, 16.f / 14 + 1.f / 16};
        require_elements(state, what.size, what.type, bounds[what.encoding]);

        // By whether it exports, and whether it has one thread.
        std::vector<double> ours[2][2], peer[2][2];
        for (int round = 0; round < (flags.quick ? 5 : 7); round++)
            for (const bool is_lone : {false, true}) {
                const auto plain = [&](uint8_t *to, const uint8_t *from) {
                    return bench::seconds(
                        [&] { memcpy_on_threads(to, from, what.size, is_lone ? 1 : threads); });
                };
                // The peer's copies come between ours, so that no side finds its source in a processor's
                // cache.
                ours[true][is_lone].push_back((is_lone ? lone : shared).export_seconds(buffer));
                peer[true][is_lone].push_back(plain(copy, state));
                ours[false][is_lone].push_back((is_lone ? lone : shared).import_seconds(buffer));
                peer[false][is_lone].push_back(plain(state, copy));
            }
        const std::string against = what.encoding ? "memcpy-source" : "memcpy";
        for (const bool exports : {true, false}) {
            const auto row = [&](const char *suffix, bool is_lone, bool is_peer_lone,
                                 const std::string &name) {
                report.row(what.name(exports) + suffix, "GB/s",
                           what.size / bench::median(ours[exports][is_lone]) / 1e9,
                           what.size / bench::median(peer[exports][is_peer_lone]) / 1e9, name,
                           bench::Better::Higher);
            };
            row("", false, true, against);
            row(", one thread", true, true, "report:" + against);
            row(", as many threads", false, false, "report:" + against);
        }
    }
}
