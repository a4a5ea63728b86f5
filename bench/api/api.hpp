// A job is done by several sides in turn, which must agree on its result.
#ifndef KVLOFT_BENCH_API_HPP
#define KVLOFT_BENCH_API_HPP

#include <filesystem>
#include <functional>

#include "../common/objects.hpp"

namespace api {

using namespace bench;
using kvloft::check;
using kvloft::detail::sized;
using Tokens = std::vector<uint32_t>;
namespace fs = std::filesystem;

struct Side {
    std::string name;
    // Gives a count of what it did or found.
    std::function<uint64_t()> run;
    // Comes before each run, off the clock.
    std::function<void()> prepare = [] {};
};

class Bench {
public:
    explicit Bench(const Flags &given)
        : memory(given.operands.at(0)),
          disk(given.operands.at(1)),
          tool(given.operands.at(2)),
          plain_script(given.operands.at(3)),
          flags_(given),
          report_(given) {}

    // The last side is the plain one, and each of the others gets a row against it.
    void compare(const std::string &job, const std::vector<Side> &sides);

    // Empty directories, on tmpfs and on a disk.
    const std::string memory, disk;
    const std::string tool, plain_script;

private:
    const Flags flags_;
    Report report_;
};

// The name of each job begins with that of its group.
using Group = void(Bench &);
Group metrics_group, records_group, store_group, digest_group, blobs_group, resident_group, pool_group,
    snapshot_group, index_group, filter_group, tool_group;

Tokens random_tokens(size_t count, uint64_t seed);
inline kvloft::Identity model() { return kvloft::Identity().add("weights", "bench"); }

// A sink for the C calls that deliver bytes, whose `user` is a vector.
void keep_bytes(void *user, const uint8_t *bytes, size_t size);

// These give the number of bytes.
size_t write_file(const std::string &path, const void *data, size_t size);
size_t read_file(const std::string &path, void *data, size_t size);
void empty_directory(const std::string &path);

// OpenSSL's SHA-256 of the pieces that `next` gives, until one is empty.
std::string sha256(const std::function<std::string_view()> &next);
inline std::string sha256(std::string_view first, std::string_view second = {}) {
    return sha256([&] { return std::exchange(first, std::exchange(second, {})); });
}

}  // namespace api

#endif
