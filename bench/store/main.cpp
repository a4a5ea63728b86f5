// The local tier through the C ABI, one object a call. The two sides take turns, and each row is a median.
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "../common/objects.hpp"

using namespace bench;

namespace {

// A store in a directory of its own, which goes with it.
struct Scratch {
    std::string path;
    kvloft::Store store;
    Scratch(const std::string &parent, const std::string &options)
        : path(parent + "/kv"), store(kvloft::Store::connect(path + "?" + options)) {}
    ~Scratch() { std::filesystem::remove_all(path); }
};

// The room that `bytes` of objects need, with the table and the slack of eviction.
std::string size_for(size_t bytes) { return "size=" + std::to_string(bytes + bytes / 12); }

struct Bench {
    Flags flags;
    Report report{flags};
    Buffer source{GiB}, target{GiB};
    const int rounds = flags.quick ? 3 : 7;

    double time_memcpy(char *to, const char *from, size_t size, size_t threads) {
        const auto copy = [&](size_t thread) {
            for (size_t at = thread * size; at < GiB; at += threads * size)
                std::memcpy(to + at, from + at, size);
        };
        return seconds([&] {
            std::vector<std::thread> others;
            for (size_t thread = 1; thread < threads; thread++) others.emplace_back(copy, thread);
            copy(0);
            for (auto &other : others) other.join();
        });
    }

    double put_fresh(const kvloft::Store &store, size_t size, size_t bytes = GiB) {
        const auto names = fresh_names(bytes / size);
        auto items = items_for(names, source.data(), size);
        return time_batches(kvloft_store_batch_put, store, items, 1);
    }

    void against_memcpy(const std::string &memory) {
        const Scratch scratch(memory, size_for(GiB));
        const double first_fill = put_fresh(scratch.store, MiB);
        report.row("first fill of a new store, 1MiB", "GB/s", GiB / 1e9 / first_fill,
                   GiB / 1e9 / time_memcpy(target.data(), source.data(), MiB, 1), "report:memcpy",
                   Better::Higher);
        for (uint32_t threads : {1, 2}) {
            const auto store =
                kvloft::Store::connect(scratch.path, kvloft::StoreOptions().copy_threads(threads));
            put_fresh(store, MiB);
            for (size_t size : {1 * MiB, 2 * MiB, 4 * MiB, 8 * MiB}) {
                std::vector<double> puts, gets, copies;
                for (int round = 0; round < rounds; round++) {
                    const auto names = fresh_names(GiB / size);
                    auto out = items_for(names, source.data(), size),
                         in = items_for(names, target.data(), size);
                    copies.push_back(time_memcpy(target.data(), source.data(), size, threads));
                    puts.push_back(time_batches(kvloft_store_batch_put, store, out, 1));
                    target.data()[size] ^= 1;
                    gets.push_back(time_batches(kvloft_store_batch_get, store, in, 1));
                    require(std::memcmp(target.data(), source.data(), 2 * size) == 0,
                            "a get gave other bytes");
                }
                const auto name = size_name(size) + (threads == 1 ? ", 1 thread" : ", 2 threads");
                const double copy_rate = GiB / 1e9 / median(copies);
                report.row("put " + name, "GB/s", GiB / 1e9 / median(puts), copy_rate, "memcpy",
                           Better::Higher);
                report.row("get " + name, "GB/s", GiB / 1e9 / median(gets), copy_rate, "memcpy",
                           Better::Higher);
            }
        }
        two_processes(scratch.path);
    }

    // Each process puts half of the bytes on one thread, into the same full store.
    void two_processes(const std::string &path) {
        const auto options = kvloft::StoreOptions().copy_threads(1);
        int ready[2];
        require(pipe(ready) == 0, "no pipe");
        std::vector<double> times;
        const pid_t child = fork();
        const auto store = kvloft::Store::connect(path, options);
        // The child would otherwise draw the same names.
        fresh_names(child == 0 ? 100000 : 0);
        put_fresh(store, MiB);
        char byte = 0;
        require((child == 0 ? write(ready[1], &byte, 1) : read(ready[0], &byte, 1)) == 1, "the child failed");
        for (int round = 0; round < 2 * rounds; round++) times.push_back(put_fresh(store, MiB, GiB / 2));
        if (child == 0) _exit(0);
        waitpid(child, nullptr, 0);
        report.row("put 1MiB, two processes", "GB/s", GiB / 1e9 / median(times),
                   GiB / 1e9 / time_memcpy(target.data(), source.data(), MiB, 2), "report:memcpy",
                   Better::Higher);
    }

    // The peer writes a file for each object and reads it back: no checksum, no rename, no fsync, and
    // the removal of its old files is not timed. kvloft's store is full, so each of its puts evicts.
    void against_files(const std::string &parent, const std::string &against, size_t size) {
        const size_t count = std::min<size_t>(256 * MiB / size, flags.quick ? 8192 : 32768);
        const Scratch scratch(parent,
                              size_for(count * (size + KiB)) + "&objects=" + std::to_string(count * 5 / 4));
        for (int fill = 0; fill < 2; fill++) put_fresh(scratch.store, size, count * size);
        const std::string files = parent + "/files";
        std::vector<double> ours[3], theirs[3];
        for (int round = 0; round < rounds; round++) {
            auto names = fresh_names(count);
            std::filesystem::create_directory(files);
            const int directory = open(files.c_str(), O_DIRECTORY);
            const auto each_file = [&](auto work) {
                return seconds([&] {
                    for (size_t at = 0; at < count; at++)
                        require(work(names[at].c_str(), at * size), "a file failed");
                });
            };
            auto items = items_for(names, source.data(), size);
            ours[0].push_back(time_batches(kvloft_store_batch_put, scratch.store, items, 1));
            theirs[0].push_back(each_file([&](const char *name, size_t offset) {
                const int file = openat(directory, name, O_WRONLY | O_CREAT | O_EXCL, 0600);
                return write(file, source.data() + offset, size) == ssize_t(size) && close(file) == 0;
            }));

            std::shuffle(names.begin(), names.end(), std::mt19937(round));
            items = items_for(names, target.data(), size);
            ours[1].push_back(time_batches(kvloft_store_batch_get, scratch.store, items, 1));
            theirs[1].push_back(each_file([&](const char *name, size_t offset) {
                const int file = openat(directory, name, O_RDONLY);
                return read(file, target.data() + offset, size) == ssize_t(size) && close(file) == 0;
            }));
            ours[2].push_back(time_batches(kvloft_store_batch_exists, scratch.store, items, 1));
            theirs[2].push_back(each_file(
                [&](const char *name, size_t) { return faccessat(directory, name, F_OK, 0) == 0; }));
            close(directory);
            std::filesystem::remove_all(files);
        }
        const char *calls[] = {"put ", "get ", "exists "};
        for (int call = 0; call < 3; call++)
            report.row(calls[call] + size_name(size), "us", median(ours[call]) / count * 1e6,
                       median(theirs[call]) / count * 1e6, against, Better::Lower);
    }

    void scale(const std::string &disk) {
        const auto time_open = [](const std::string &path) {
            std::vector<double> times;
            for (int round = 0; round < 5; round++)
                times.push_back(seconds([&] { kvloft::Store::connect(path); }));
            return median(times) * 1e3;
        };
        const Scratch scratch(disk, "size=4600M&objects=1000000");
        const double empty = time_open(scratch.path);
        for (int part = 0; part < 10; part++) put_fresh(scratch.store, 64, 64 * 100000);
        require(scratch.store.stats().objects == 1000000, "the store lost objects");
        report.row("open a store of a million objects", "ms", time_open(scratch.path), empty,
                   "report:empty-store", Better::Lower);
    }

    void table_share(const std::string &memory) {
        const Scratch scratch(memory, "size=256M");
        put_fresh(scratch.store, 64 * KiB, 512 * MiB);
        const auto stats = scratch.store.stats();
        report.row("the table's share, 64KiB objects", "%", 100.0 * stats.table_bytes / stats.budget_bytes, 2,
                   "report:limit", Better::Lower);
        report.row("the objects' share, 64KiB objects", "%", 100.0 * stats.object_bytes / stats.budget_bytes,
                   85, "report:limit", Better::Higher);
    }
};

}  // namespace

int main(int argc, char **argv) {
    Bench bench{Flags(argc, argv)};
    require(bench.flags.operands.size() == 2, "give a directory in memory and one on disk");
    const std::string memory = bench.flags.operands[0], disk = bench.flags.operands[1];
    if (bench.flags.wants("memcpy")) bench.against_memcpy(memory);
    for (size_t size : {4 * KiB, 64 * KiB})
        if (bench.flags.wants("files-tmpfs")) bench.against_files(memory, "files-tmpfs", size);
    for (size_t size : {4 * KiB, 64 * KiB, MiB})
        if (bench.flags.wants("files-disk")) bench.against_files(disk, "files-disk", size);
    if (bench.flags.wants("table")) bench.table_share(memory);
    if (bench.flags.wants("open") && !bench.flags.quick) bench.scale(disk);
}
