// Ten times a job allocates about ten times the bytes. `scripts/bench scaling` times the same jobs.
#include "../../bench/scaling/jobs.hpp"

#include <atomic>

static std::atomic<size_t> allocated;

// The library's allocations come here too.
extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

void *malloc(size_t size) noexcept { return allocated += size, __libc_malloc(size); }
void *calloc(size_t count, size_t size) noexcept {
    return allocated += count * size, __libc_calloc(count, size);
}
void *realloc(void *data, size_t size) noexcept { return allocated += size, __libc_realloc(data, size); }
int posix_memalign(void **data, size_t alignment, size_t size) noexcept {
    allocated += size;
    return (*data = __libc_memalign(alignment, size)) ? 0 : ENOMEM;
}
}

int main(int argc, char **argv) {
    bench::require(argc == 3, "usage: growth MEMORY DISK");
    size_t most = 0;
    for (const auto &job : scaling::jobs) {
        if (!job.is_deterministic) continue;
        const auto bytes_for = [&](size_t n) {
            size_t bytes = 0;
            scaling::run(job, {n, std::string(argv[1]) + "/growth", "", [&](const auto &work) {
                                   const size_t before = allocated;
                                   work();
                                   bytes = allocated - before;
                               }});
            return bytes;
        };
        const size_t usual = bytes_for(job.usual), tenfold = bytes_for(10 * job.usual);
        // A list that doubles may be full at one size and half empty at the other, and a short one lies on
        // the stack.
        bench::require(tenfold <= 20 * usual + (64 << 10), std::string(job.name) + " allocates " +
                                                               std::to_string(usual) + " bytes, and then " +
                                                               std::to_string(tenfold));
        most = std::max(most, tenfold);
    }
    bench::require(most > 1 << 20, "the library's allocations were not counted");
}
