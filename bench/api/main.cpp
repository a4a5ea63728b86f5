// usage: api MEMORY_DIR DISK_DIR KVLOFT_TOOL PLAIN_SCRIPT [flags]
#include <fcntl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include "api.hpp"

namespace api {

void Bench::compare(const std::string &job, const std::vector<Side> &sides) {
    if (!flags_.wants(job)) return;
    constexpr double turn_seconds = 0.003;
    std::vector<std::vector<double>> times(sides.size());
    std::vector<uint64_t> results(sides.size());
    // The first round is a warm-up.
    for (int round = 0; round <= (flags_.quick ? 3 : 11); round++) {
        for (size_t side = 0; side < sides.size(); side++) {
            double on_clock = 0, in_all = 0;
            size_t runs = 0;
            for (; in_all < turn_seconds; runs++) {
                const double prepared = seconds(sides[side].prepare);
                const double time = seconds([&] { results[side] = sides[side].run(); });
                on_clock += time, in_all += prepared + time;
            }
            if (round > 0) times[side].push_back(on_clock / runs * 1e6);
        }
        for (const uint64_t result : results)
            require(result == results.back() && result > 0,
                    job + ": one side gave " + std::to_string(result) + ", and the plain one " +
                        std::to_string(results.back()));
    }
    for (size_t side = 0; side + 1 < sides.size(); side++)
        report_.row(job + ", " + sides[side].name, "us", median(times[side]), median(times.back()),
                    "report:" + sides.back().name, Better::Lower);
}

Tokens random_tokens(size_t count, uint64_t seed) {
    std::mt19937_64 random(seed);
    Tokens tokens(count);
    for (uint32_t &token : tokens) token = random() % 150'000;
    return tokens;
}

void keep_bytes(void *user, const uint8_t *bytes, size_t size) {
    static_cast<std::vector<uint8_t> *>(user)->assign(bytes, bytes + size);
}

size_t write_file(const std::string &path, const void *data, size_t size) {
    const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
    require(write(file, data, size) == ssize_t(size) && close(file) == 0, "cannot write a file");
    return size;
}

size_t read_file(const std::string &path, void *data, size_t size) {
    const int file = open(path.c_str(), O_RDONLY);
    require(read(file, data, size) == ssize_t(size) && close(file) == 0, "cannot read a file");
    return size;
}

void empty_directory(const std::string &path) {
    fs::remove_all(path);
    fs::create_directory(path);
}

std::string sha256(const std::function<std::string_view()> &next) {
    static const EVP_MD *const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
    static EVP_MD_CTX *const context = EVP_MD_CTX_new();
    std::string digest(32, '\0');
    require(EVP_DigestInit_ex(context, algorithm, nullptr), "OpenSSL has no SHA-256");
    for (std::string_view piece; !(piece = next()).empty();)
        EVP_DigestUpdate(context, piece.data(), piece.size());
    EVP_DigestFinal_ex(context, reinterpret_cast<unsigned char *>(digest.data()), nullptr);
    return digest;
}

}  // namespace api

int main(int argc, char **argv) try {
    using namespace api;
    const Flags flags(argc, argv);
    Bench bench(flags);
    // The metrics come first, since every handle that is opened adds to them.
    const std::pair<std::string, Group *> groups[] = {
        {"metrics", metrics_group}, {"records", records_group},   {"store", store_group},
        {"digest", digest_group},   {"blobs", blobs_group},       {"resident", resident_group},
        {"pool", pool_group},       {"snapshot", snapshot_group}, {"index", index_group},
        {"filter", filter_group},   {"tool", tool_group}};
    // With --only, the other groups are not even set up, which keeps them out of a profile.
    const auto is_named = [&](const auto &group) { return flags.only.rfind(group.first, 0) == 0; };
    const bool names_one = std::any_of(std::begin(groups), std::end(groups), is_named);
    for (const auto &group : groups) {
        if (names_one && !is_named(group)) continue;
        group.second(bench);
        empty_directory(bench.memory);
        empty_directory(bench.disk);
    }
} catch (const std::exception &error) {
    bench::require(false, error.what());
}
