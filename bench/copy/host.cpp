// Verified saves and loads of host pages on tmpfs, against a loop of memcpy over the same runs.
// Operands: a directory on tmpfs, and the bytes to move.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "geometry.hpp"

namespace {

constexpr uint64_t huge_page = 2 << 20;
constexpr int madv_collapse = 25;

// Private memory, or a file's, on huge pages where the kernel gives them, as kvloft's own arena is.
char *map(uint64_t size, int file = -1) {
    void *room = mmap(nullptr, size + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bench::require(room != MAP_FAILED, "mmap");
    char *start = static_cast<char *>(room) + -reinterpret_cast<uintptr_t>(room) % huge_page;
    if (file >= 0) {
        bench::require(ftruncate(file, size) == 0, "ftruncate");
        bench::require(mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == start,
                       "mmap");
        for (uint64_t at = 0; at < size; at += huge_page) start[at] = 1;
    }
    madvise(start, size, file >= 0 ? madv_collapse : MADV_HUGEPAGE);
    return static_cast<char *>(std::memset(start, 1, size));
}

}  // namespace

int main(int argc, char **argv) {
    const bench::Flags flags(argc, argv);
    const std::string directory = flags.operands.at(0);
    const uint64_t total = std::stoull(flags.operands.at(1));
    char *const pool = map(total);
    char *const stored = map(total, open((directory + "/peer").c_str(), O_RDWR | O_CREAT, 0600));
    bench::write_pattern(pool, total);
    const auto store = bench::connect_store(directory, total, 0),
               lone = bench::connect_store(directory, total, 1);
    bench::Report report(flags);

    for (const auto &geometry : bench::geometries(total)) {
        if (!flags.wants(geometry.label())) continue;
        const bench::Engine engine(store, geometry, store.register_region(pool, total));
        const bench::Engine one_thread(lone, geometry, lone.register_region(pool, total));
        engine.save_seconds();
        std::memset(pool, 0, geometry.bytes());
        engine.load_seconds();
        bench::require_pattern(pool, total);

        for (const bool saves : {true, false}) {
            const auto peer = [&] {
                if (saves)
                    geometry.each_run(
                        [&](auto at, auto to, auto n) { std::memcpy(stored + to, pool + at, n); });
                else
                    geometry.each_run(
                        [&](auto at, auto from, auto n) { std::memcpy(pool + at, stored + from, n); });
            };
            const auto ours = [saves](const auto &side) {
                return saves ? side.save_seconds() : side.load_seconds();
            };
            std::vector<std::function<double()>> sides{[&] { return bench::seconds(peer); },
                                                       [&] { return ours(engine); }};
            if (!flags.quick) sides.push_back([&] { return ours(one_thread); });
            if (!flags.quick && !saves) sides.push_back([&] { return engine.load_seconds(true); });
            const auto rates = bench::rates(geometry.bytes(), flags.quick ? 3 : 5, sides);
            const char *const suffixes[] = {"", "", ", one thread", ", by layers"};
            for (size_t side = 1; side < sides.size(); side++)
                report.row((saves ? "save " : "load ") + geometry.label() + suffixes[side], "GB/s",
                           rates[side], rates[0], side == 1 ? "memcpy-runs" : "report:memcpy-runs",
                           bench::Better::Higher);
        }
    }
}
