// kill -9 and SIGSTOP at random moments, under several writers and readers.
#include "harness.h"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>

enum { NAMES = 600, WORKERS = 4, KILLS = 250, BUDGET = 8 << 20 };

static const char *directory;
// Shared with the workers: how many verified hits they have had.
static volatile uint64_t *hits;

static size_t size_of(uint64_t id) { return 1 + next_random(&id) % (id % 16 ? 20 * KIB : 700 * KIB); }

static void name_of(char name[32], uint64_t id) { snprintf(name, 32, "t%d/%d", (int)(id % 7), (int)id); }

static void write_one(kvloft_store *store, kvloft_item item, uint64_t id, bool in_place) {
    char parent[32], group[32];
    name_of(parent, id - 1);
    snprintf(group, sizeof group, "g%d", (int)id / 2);
    item.parent = id % 8 ? parent : NULL;
    item.group = id < NAMES / 4 ? group : NULL;
    if (in_place) {
        kvloft_reservation *room;
        size_t size;
        OK(kvloft_store_reserve(store, &item, sizeof item, 0, &room));
        if (!room) return;
        OK(kvloft_reservation_bytes(room, &item.data, &size));
        fill(item.data, size, id);
        OK(kvloft_reservation_commit(room, 0, NULL));
    } else {
        item.data = filled(item.size, id);
        OK(kvloft_store_batch_put(store, &item, 1, sizeof item, 0, NULL));
        free(item.data);
    }
}

static void read_one(kvloft_store *store, kvloft_item item, uint64_t id, bool in_place) {
    if (in_place) {
        kvloft_borrow *borrow;
        const void *data;
        size_t size;
        OK(kvloft_store_borrow(store, &item, sizeof item, 0, &borrow));
        if (borrow) {
            OK(kvloft_borrow_bytes(borrow, &data, &size));
            CHECK(size == item.size && holds(data, size, id));
            OK(kvloft_borrow_release(borrow));
        }
    } else {
        item.outcome = get_seeded(store, item.name, item.size, id);
    }
    CHECK(item.outcome == KVLOFT_ITEM_DONE || item.outcome == KVLOFT_ITEM_MISSING);
    __atomic_fetch_add(hits, item.outcome == KVLOFT_ITEM_DONE, __ATOMIC_RELAXED);
}

static void churn(uint64_t seed) {
    kvloft_store *store = connect_to(directory, "kv");
    for (;;) {
        const uint64_t id = next_random(&seed) % NAMES, choice = next_random(&seed) % 400;
        char name[32];
        name_of(name, id);
        if (choice == 0) purge_prefix(store, "t3/");
        else (choice & 1 ? write_one : read_one)(store, item_of(name, NULL, size_of(id)), id, choice & 2);
    }
}

// Tiny objects, so that it holds the lock most of the time.
static void write_forever(uint64_t seed) {
    kvloft_store *store = connect_to(directory, "kv");
    for (;; seed++) {
        char name[32];
        snprintf(name, sizeof name, "tiny/%llu", (unsigned long long)seed);
        put_seeded(store, name, 8, 0);
    }
}

// Gives the worker's id in this namespace. In a namespace of its own, every worker has id 1.
static pid_t start(void (*work)(uint64_t), uint64_t seed, bool own_namespace) {
    int ends[2];
    pid_t worker;
    CHECK(pipe(ends) == 0);
    const pid_t starter = fork();
    if (starter == 0) {
        CHECK(!own_namespace || unshare(CLONE_NEWPID) == 0);
        if ((worker = fork()) == 0) work(seed);
        _exit(write(ends[1], &worker, sizeof worker) != sizeof worker);
    }
    expect_success(starter);
    CHECK(read(ends[0], &worker, sizeof worker) == sizeof worker && close(ends[0]) == 0 &&
          close(ends[1]) == 0);
    return worker;
}

static void kill_worker(pid_t worker) {
    int status;
    CHECK(kill(worker, SIGKILL) == 0 && waitpid(worker, &status, 0) == worker);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

static int open_in_store(const char *file) {
    char path[4096];
    snprintf(path, sizeof path, "%s/kv/%s", directory, file);
    return open(path, O_RDONLY);
}

static uint64_t bytes_on_device(void) {
    DIR *files = fdopendir(open_in_store(""));
    uint64_t bytes = 0;
    struct stat about;
    for (struct dirent *file; (file = readdir(files));)
        if (strcmp(file->d_name, "..") != 0 && fstatat(dirfd(files), file->d_name, &about, 0) == 0)
            bytes += about.st_blocks * 512;
    closedir(files);
    return bytes;
}

static void nothing_has_leaked(kvloft_store *store) {
    const kvloft_stats stats = stats_of(store);
    CHECK(stats.handles == 1 && stats.pinned_bytes == 0);
    CHECK(put_seeded(store, "all", stats.capacity_bytes, 1) == KVLOFT_ITEM_DONE);
    CHECK(get_seeded(store, "all", stats.capacity_bytes, 1) == KVLOFT_ITEM_DONE &&
          purge_prefix(store, "") == 1);
}

static void kills_cost_only_entries(kvloft_store *store) {
    pid_t workers[WORKERS];
    uint64_t seed = 1;
    *hits = 0;
    for (int i = 0; i < WORKERS; i++) workers[i] = start(churn, next_random(&seed), i % 2);
    for (int round = 0; round < KILLS || *hits < 1000; round++) {
        const int i = next_random(&seed) % WORKERS;
        usleep(next_random(&seed) % 8000);
        kill_worker(workers[i]);
        CHECK(bytes_on_device() <= BUDGET && round < 100 * KILLS);
        workers[i] = start(churn, next_random(&seed), i % 2);
    }
    for (int i = 0; i < WORKERS; i++) kill_worker(workers[i]);
    nothing_has_leaked(store);
}

static void reads_go_on_under_a_frozen_writer(kvloft_store *store) {
    kvloft_item kept = item_of("kept", filled(100, 1), 100), item = item_of("new", "1", 1);
    kept.priority = 1;
    OK(kvloft_store_batch_put(store, &kept, 1, sizeof kept, 0, NULL));
    const pid_t writer = start(write_forever, 0, true);
    const int table = open_in_store("kvloft.table");
    for (uint32_t lock = 0; !lock;) {
        CHECK(kill(writer, SIGCONT) == 0 && usleep(500) == 0 && kill(writer, SIGSTOP) == 0);
        CHECK(waitpid(writer, NULL, WUNTRACED) == writer &&
              pread(table, &lock, sizeof lock, 0) == sizeof lock);
    }

    kvloft_store *latecomer = connect_to(directory, "kv");
    CHECK(get_seeded(latecomer, "kept", 100, 1) == KVLOFT_ITEM_DONE);
    const double before = now_ms();
    FAILS(kvloft_store_batch_put(store, &item, 1, sizeof item, 50, NULL), BUSY, "another writer");
    CHECK(now_ms() - before >= 50 && item.outcome == KVLOFT_ITEM_FAILED);
    CHECK(purge_prefix(store, "kept") == 1 && !exists(latecomer, "kept"));
    OK(kvloft_store_close(latecomer, 0));

    kill_worker(writer);
    CHECK(put_seeded(store, "new", 1, 1) == KVLOFT_ITEM_DONE && !exists(store, "kept"));
    nothing_has_leaked(store);
    close(table);
    free(kept.data);
}

static void purge_and_die(uint64_t count) {
    CHECK(purge_prefix(connect_to(directory, "kv"), "gone/") == count);
    raise(SIGKILL);
}

static void a_purge_survives_a_kill(kvloft_store *store) {
    int status;
    put_seeded(store, "gone/1", 100, 1);
    put_seeded(store, "gone/2", 100, 2);
    put_seeded(store, "stays", 100, 3);
    CHECK(waitpid(start(purge_and_die, 2, false), &status, 0) > 0 && WIFSIGNALED(status));
    kvloft_store *fresh = connect_to(directory, "kv");
    CHECK(!exists(fresh, "gone/1") && !exists(fresh, "gone/2") && exists(fresh, "stays"));
    OK(kvloft_store_close(fresh, 0));
}

int main(int argc, char **argv) {
    CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    hits = mmap(NULL, sizeof *hits, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int arg = 1; arg < argc; arg++) {
        directory = argv[arg];
        kvloft_store *store = connect_to(directory, "kv?size=8MiB");
        kills_cost_only_entries(store);
        reads_go_on_under_a_frozen_writer(store);
        a_purge_survives_a_kill(store);
        OK(kvloft_store_close(store, 0));
    }
    return 0;
}
