// kill -9 and SIGSTOP at random moments. usage: soak MEMORY_DIRECTORY DISK_DIRECTORY KILLS READS SEED
//
// Victims work on the memory tier, the disk tier or the stack of both, some in PID namespaces of their own.
// One process is never killed, and its memory, descriptors and threads must stay flat.
#include "aftermath.h"
#include "churn.h"
#include "processes.h"

#include <stdatomic.h>
#include <sys/mman.h>

enum { VICTIMS = 4, BUDGET = 8 << 20, REPORTS = 10, MEMORY_SLACK_KIB = 2048, THREAD_SLACK = 4 };

typedef struct {
    long memory_kib, descriptors, threads;
} Usage;

static char directories[2][1024], urls[3][4096];
static struct {
    _Atomic uint64_t reads, read_bytes, writes, busy;
    // The survivor fills in `usage`, and then clears this.
    atomic_bool wants_usage;
    Usage usage;
} *shared;

// Nothing here harms the files, so a death must never look like damage.
static void refuse_damage(void *user, uint32_t level, const char *message) {
    (void)user;
    check_at(level != KVLOFT_LOG_ERROR && !strstr(message, "damaged"), message, __FILE__, __LINE__);
}

static void step(Churner *churner) {
    churn_once(churner);
    shared->reads += churner->tally.reads;
    shared->read_bytes += churner->tally.read_bytes;
    shared->writes += churner->tally.writes;
    shared->busy += churner->tally.busy;
    churner->tally = (Tally){0};
}

static void be_victim(uint64_t seed) {
    static Churner churner;
    churner.seed = seed;
    open_churner(&churner, urls[seed % 8 < 2 ? 1 + seed % 8 : 0]);
    for (;;) step(&churner);
}

// It keeps one connection throughout, and makes and ends others.
static void survive(uint64_t seed) {
    static Churner lasting, passing;
    lasting.seed = seed, passing.seed = ~seed;
    open_churner(&lasting, urls[2]);
    for (;;) {
        for (int i = 0; i < 200; i++) step(&lasting);
        if (shared->wants_usage) {
            shared->usage = (Usage){own_status("RssAnon:"), open_descriptors(), own_status("Threads:")};
            shared->wants_usage = false;
        }
        open_churner(&passing, urls[0]);
        for (int i = 0; i < 20; i++) step(&passing);
        close_churner(&passing);
    }
}

// Polls are counted, not seconds, so that a machine which was suspended is no hang.
#define AWAIT(condition) \
    for (int polls = 0; !(condition); usleep(500)) CHECK(++polls < 200000 && waitpid(-1, NULL, WNOHANG) == 0)

static Usage report(uint64_t kills, uint64_t freezes) {
    shared->wants_usage = true;
    AWAIT(!shared->wants_usage);
    const Usage usage = shared->usage;
    printf("%7" PRIu64 " %8" PRIu64 " %15" PRIu64 " %9.1f %10" PRIu64 " %7" PRIu64 " %11ld %12ld %8ld\n",
           kills, freezes, shared->reads, shared->read_bytes / 1e9, shared->writes, shared->busy,
           usage.memory_kib, usage.descriptors, usage.threads);
    fflush(stdout);
    return usage;
}

// Reads must go on whatever the frozen process holds. Unless that is the lock, it may stay frozen until the
// pages that it was reading have been given to other objects.
static void freeze_for_a_while(pid_t worker, uint64_t *seed) {
    CHECK(kill(worker, SIGSTOP) == 0 && waitpid(worker, NULL, WUNTRACED) == worker);
    const uint64_t reads = shared->reads, busy = shared->busy,
                   writes = shared->writes + next_random(seed) % 2000;
    AWAIT(shared->reads > reads && (shared->writes > writes || shared->busy > busy));
    CHECK(kill(worker, SIGCONT) == 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 6 && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    const uint64_t all_kills = atoll(argv[3]), reads_a_kill = (atoll(argv[4]) + all_kills - 1) / all_kills;
    uint64_t seed = atoll(argv[5]), freezes = 0;
    CHECK(all_kills >= REPORTS);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    prepare_churn();
    OK(kvloft_set_log(refuse_damage, NULL, KVLOFT_LOG_WARNING));
    for (int tier = 0; tier < 2; tier++) {
        kvloft_store *store;
        snprintf(directories[tier], sizeof *directories, "%s/soak", argv[1 + tier]);
        snprintf(urls[tier], sizeof *urls, "%s/soak?size=%d&objects=1500&daily_writes=1000T", argv[1 + tier],
                 BUDGET);
        OK(kvloft_store_connect(urls[tier], NULL, &store) || kvloft_store_close(store, 0));
    }
    strcat(strcat(strcpy(urls[2], urls[0]), ";"), urls[1]);

    const pid_t survivor = start(survive, next_random(&seed), false);
    pid_t victims[VICTIMS];
    for (int i = 0; i < VICTIMS; i++) victims[i] = start(be_victim, next_random(&seed), i % 2);
    puts("  kills  freezes  verified reads  their GB     writes    busy  memory KiB  descriptors  threads");
    Usage warm = {0}, last = {0};
    for (uint64_t kills = 1, reports = 0; kills <= all_kills; kills++) {
        const int i = next_random(&seed) % VICTIMS;
        const uint64_t writes = shared->writes;
        AWAIT(shared->writes > writes && shared->reads >= kills * reads_a_kill);
        usleep(next_random(&seed) % 2000);
        if (next_random(&seed) % 32 == 0) {
            freeze_for_a_while(victims[next_random(&seed) % VICTIMS], &seed);
            freezes++;
        }
        kill_worker(victims[i]);
        CHECK(bytes_on_device(directories[0]) <= BUDGET && bytes_on_device(directories[1]) <= BUDGET);
        victims[i] = start(be_victim, next_random(&seed), i % 2);
        if (kills * REPORTS / all_kills > reports) {
            last = report(kills, freezes);
            if (++reports == 3) warm = last;
        }
    }
    CHECK(last.memory_kib <= warm.memory_kib + MEMORY_SLACK_KIB && last.descriptors == warm.descriptors);
    CHECK(last.threads <= warm.threads + THREAD_SLACK);

    kill_worker(survivor);
    for (int i = 0; i < VICTIMS; i++) kill_worker(victims[i]);
    for (int tier = 0; tier < 2; tier++) {
        kvloft_store *store;
        OK(kvloft_store_connect(urls[tier], NULL, &store));
        nothing_has_leaked(store);
        OK(kvloft_store_close(store, 0));
    }
    return 0;
}
