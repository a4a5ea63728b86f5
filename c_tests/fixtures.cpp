// What each format version stored, which every later build must open whole. The files in fixtures/ never
// change. With a third argument, it writes the present formats to that directory, as the fixtures of a new
// version.
#include <filesystem>
#include <fstream>

#include "resident.h"

namespace {

namespace fs = std::filesystem;
using Bytes = std::vector<uint8_t>;

constexpr size_t n_tokens = 9, object_bytes = 5000;

kvloft::Cache open(const kvloft::Store &store) {
    using kvloft::Space;
    return kvloft::Cache::open(
        identity(), options().store(store).space(Space(KVLOFT_SPACE_PAGED)).space(Space(KVLOFT_SPACE_RING)));
}

kvloft::Sequence sequence_of(const kvloft::Cache &cache) {
    return cache.sequence(prompt("ab"), kvloft::Scope().salt("red"));
}

Bytes seeded(uint64_t seed) {
    Bytes bytes(object_bytes);
    return fill(bytes.data(), bytes.size(), seed), bytes;
}

// Groups of small integers whose peak is 127, which Q8 keeps exactly.
struct Floats {
    explicit Floats(const kvloft::Store &store)
        : tensor{store.register_region(values.data(), sizeof values), 0},
          pool(store, KVLOFT_ORDER_CONTIGUOUS, {&tensor, 1},
               {3, 1, 1, sizeof values / 3, KVLOFT_ELEMENT_F32}) {}
    static float at(size_t index) { return index % 32 ? float(index) - 50 : 127; }

    std::array<float, 96> values{};
    kvloft_tensor tensor;
    kvloft::Pool pool;
};

Bytes read(const fs::path &path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

void write(const fs::path &path, const Bytes &bytes) {
    std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char *>(bytes.data()), bytes.size());
}

void make(const fs::path &directory) {
    fs::create_directories(directory);
    kvloft::records::start(directory / "records", kvloft::records::Options().full().label("fixture"));
    const auto store = kvloft::Store::connect((directory / "store").string() + "?size=256KiB");
    const auto cache = open(store);
    auto sequence = sequence_of(cache);
    sequence.advance(KVLOFT_STEP_PREFILL, 0, 8);
    for (const uint32_t part : {0, 1, 2})
        cache.publish(sequence, std::min(part, 1u), seeded(part).data(), object_bytes,
                      {{part / 2, 0}, 0, {}});
    CHECK(cache.acquire(sequence_of(cache)).tokens() == 8);
    sequence.advance(KVLOFT_STEP_DECODE, 8, 1);

    Floats floats(store);
    for (size_t index = 0; index < floats.values.size(); index++) floats.values[index] = Floats::at(index);
    for (const auto &[name, encoding] : {std::pair{"lossless", KVLOFT_ENCODING_LOSSLESS},
                                         {"q8", KVLOFT_ENCODING_Q8},
                                         {"q4", KVLOFT_ENCODING_Q4}}) {
        const auto state = kvloft::SpaceState(cache, sequence).pages(floats.pool, Numbers{0, 1, 2});
        Bytes bytes(state.size(encoding).size);
        state.snapshot(state.size(encoding), bytes).wait();
        write(directory / name, bytes);
    }
    const auto index = kvloft::Index::open(block_tokens);
    index.insert({7, 1}, {}, std::vector<uint64_t>{11, 12}, kvloft::Tokens(prompt("ab").data(), 8));
    write(directory / "index", index.dump());
    kvloft::records::mark("deploy", "build 1");
    kvloft::records::stop();
}

void check_all(const fs::path &directory) {
    const auto store = kvloft::Store::connect((directory / "store").string());
    const auto cache = open(store);
    const auto lease = cache.acquire(sequence_of(cache), {0, 0, 0, {}, {}, KVLOFT_ACCEPT_EXACT, 8});
    CHECK(lease.parts() == 3 && store.stats().objects == 3);
    for (const size_t part : {0, 1, 2}) CHECK(holds(lease.borrow(part).data(), object_bytes, part));

    for (const auto &[name, error] : {std::pair{"lossless", 0.0}, {"q8", 0.5}, {"q4", 127.0 / 14}}) {
        Floats floats(store);
        const auto sequence = sequence_of(cache);
        kvloft::SpaceState(cache, sequence)
            .pages(floats.pool, Numbers{0, 1, 2})
            .restore(read(directory / name))
            .wait();
        CHECK(sequence.state().valid_tokens == n_tokens && sequence.state().tainted == (error > 0));
        for (size_t index = 0; index < floats.values.size(); index++)
            CHECK(std::abs(floats.values[index] - Floats::at(index)) <= error);
    }

    const auto index = kvloft::Index::load(block_tokens, read(directory / "index"));
    const auto overlaps = index.query(prompt("abc"));
    CHECK(overlaps.size() == 1 && overlaps[0].worker_id == 7 && overlaps[0].device_blocks == 2);

    std::string seen;
    CHECK(!kvloft::records::sessions(directory / "records",
                                     [&](const kvloft_session &it) { seen += it.label; }));
    CHECK(!kvloft::records::read(directory / "records", "", 0,
                                 [&](const kvloft_record &it) { seen += it.kind; }));
    for (const char *word : {"fixture", "request", "publish", "mark"}) CHECK(seen.find(word) != seen.npos);
}

}  // namespace

int main(int argc, char **argv) {
    if (argc == 4) return make(argv[3]), 0;
    int versions = 0;
    for (const auto &version : fs::directory_iterator(fs::path(__FILE__).replace_extension())) {
        // Opening a store changes it, and git does not keep its files private.
        const auto copy = argv[2] / version.path().filename();
        fs::copy(version, copy, fs::copy_options::recursive);
        for (const auto &file : fs::recursive_directory_iterator(copy))
            fs::permissions(file, fs::perms::owner_all);
        check_all(copy);
        versions++;
    }
    make(fs::path(argv[1]) / "present");
    check_all(fs::path(argv[1]) / "present");
    CHECK(versions > 0);
}
