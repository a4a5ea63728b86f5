// Each system call of one job goes wrong in turn: it fails once, all fail from there on, or the process dies.
#include "aftermath.h"
#include "intercept.h"

#include <malloc.h>
#include <signal.h>
#include <sys/mman.h>

enum Mode { ONCE, FROM_THEN_ON, DEATH, MODES };
static const char *const mode_names[] = {"failing once", "failing from then on", "dying"};
// The large one is copied by several threads.
static const size_t sizes[] = {100, 9000, 1100 * KIB, 70000};
static const char *const names[] = {"small", "gone", "large", "reserved"};
enum { SMALL, GONE, LARGE, RESERVED, OBJECTS, BUDGET = 2 << 20 };

static char tiers[2][1024], url[4096];
static const char *weights;
static enum Mode mode;
static int unlucky;
static atomic_bool is_armed;
// What the job's process leaves for its parent.
static struct {
    atomic_int calls, errors;
    int failed_call;
    bool was_purged;
} *seen;

static int errno_for(int call) {
    switch (call) {
        case SYS_mmap:
        case SYS_mprotect:
            return ENOMEM;
        case SYS_clone:
        case SYS_clone3:
            return EAGAIN;
        case SYS_openat:
        case SYS_eventfd2:
            return EMFILE;
        case SYS_fallocate:
            return ENOSPC;
        default:
            return EIO;
    }
}

static int spoil(const struct seccomp_data *call) {
    const bool is_complaint = call->nr == SYS_write && call->args[0] == STDERR_FILENO;
    const int number = is_armed && !is_complaint ? seen->calls++ : -1;
    if (number == unlucky) {
        seen->failed_call = call->nr;
        if (mode == DEATH) raise(SIGKILL);
    }
    if (number == unlucky || (number > unlucky && mode == FROM_THEN_ON)) return -errno_for(call->nr);
    // The power stays on here, so waiting for the disk would only take time.
    return call->nr == SYS_fdatasync || call->nr == SYS_fsync ? 0 : PASS;
}

// A call may fail only once a fault has struck, and must then name the cause.
static bool works(kvloft_status status) {
    if (status == KVLOFT_OK) return true;
    CHECK(seen->calls > unlucky && (status == KVLOFT_ERROR_IO || status == KVLOFT_ERROR_NO_SPACE));
    CHECK(strstr(kvloft_last_error(), "(os error "));
    seen->errors++;
    return false;
}

static void refuse_panics(void *user, uint32_t level, const char *message) {
    (void)user, (void)level;
    check_at(false, message, __FILE__, __LINE__);
}

static void write_objects(kvloft_store *store) {
    kvloft_item items[OBJECTS];
    for (int i = 0; i < OBJECTS; i++) items[i] = item_of(names[i], filled(sizes[i], i), sizes[i]);
    works(kvloft_store_batch_put(store, items, LARGE, sizeof *items, 0, NULL));
    kvloft_op *op;
    if (works(kvloft_store_batch_put(store, &items[LARGE], 1, sizeof *items, 0, &op)))
        works(finish(op).status);

    kvloft_reservation *room;
    if (works(kvloft_store_reserve(store, &items[RESERVED], sizeof *items, 0, &room)) && room) {
        void *data;
        size_t size;
        OK(kvloft_reservation_bytes(room, &data, &size));
        fill(data, size, RESERVED);
        works(kvloft_reservation_commit(room, 0, NULL));
    }
    works(kvloft_store_flush(store, 0));
    for (int i = 0; i < OBJECTS; i++) free(items[i].data);
}

static void read_objects(kvloft_store *store) {
    for (int i = 0; i < OBJECTS; i++) {
        kvloft_item item = item_of(names[i], malloc(sizes[i]), sizes[i]);
        kvloft_borrow *borrow;
        const void *data;
        size_t size;
        if (works(kvloft_store_borrow(store, &item, sizeof item, 0, &borrow)) && borrow) {
            OK(kvloft_borrow_bytes(borrow, &data, &size));
            CHECK(size == sizes[i] && holds(data, size, i));
            OK(kvloft_borrow_release(borrow));
        }
        works(kvloft_store_batch_get(store, &item, 1, sizeof item, 0, NULL));
        // Nothing here harms stored bytes, so none may be dropped as damaged.
        CHECK(item.outcome == KVLOFT_ITEM_DONE
                  ? holds(item.data, sizes[i], i)
                  : item.outcome != KVLOFT_ITEM_DAMAGED && seen->calls > unlucky);
        free(item.data);
    }
}

static void purge(kvloft_store *store) {
    const kvloft_purge_request request = {.struct_size = sizeof request, .prefix = names[GONE]};
    seen->was_purged = works(kvloft_store_purge(store, &request, &(uint64_t){0}));
}

// Once calls work again, so does the handle that saw them fail.
static void await_recovery(kvloft_store *store) {
    kvloft_item item = item_of("later", "1", 1);
    for (int tries = 0; kvloft_store_batch_put(store, &item, 1, sizeof item, 0, NULL); usleep(5000))
        CHECK(++tries < 4000);
    CHECK(exists(store, "later"));
}

static void job(void) {
    kvloft_store *store = NULL;
    kvloft_digest expected, digest;
    kvloft_stats stats = {.struct_size = sizeof stats};
    const kvloft_store_options options = {.struct_size = sizeof options, .copy_threads = 2};
    OK(kvloft_set_log(refuse_panics, NULL, KVLOFT_LOG_ERROR));
    OK(kvloft_digest_file(NULL, weights, 0, &expected));
    intercept(spoil);
    const int descriptors = open_descriptors();

    is_armed = true;
    if (works(kvloft_store_connect(url, &options, &store))) {
        works(kvloft_store_event_fd(store, &(int){0}));
        write_objects(store);
        read_objects(store);
        if (works(kvloft_digest_file(store, weights, 0, &digest)))
            CHECK(memcmp(&digest, &expected, sizeof digest) == 0);
        works(kvloft_store_stats(store, 1, 0, &stats));
        works(kvloft_store_close(store, 0));
        // As after a reboot, so that what is read comes from the disk.
        is_armed = false;
        remove_tree(tiers[0]);
        is_armed = true;
    }
    store = NULL;
    if (works(kvloft_store_connect(url, &options, &store))) {
        read_objects(store);
        purge(store);
    }
    is_armed = false;

    if (store) await_recovery(store);
    OK(kvloft_store_close(store, 0));
    // A thread that was still busy lets go of its tier when it ends.
    for (int tries = 0; open_descriptors() != descriptors; usleep(1000)) CHECK(++tries < 20000);
}

static void examine(const char *tier) {
    kvloft_store *store;
    char sized[4096];
    CHECK(access(tier, F_OK) != 0 || bytes_on_device(tier) <= BUDGET);
    snprintf(sized, sizeof sized, "%s?size=%d", tier, BUDGET);
    OK(kvloft_store_connect(sized, NULL, &store));
    for (int i = 0; i < OBJECTS; i++) CHECK(get_seeded(store, names[i], sizes[i], i) != KVLOFT_ITEM_DAMAGED);
    CHECK(!seen->was_purged || !exists(store, names[GONE]));
    nothing_has_leaked(store);
    OK(kvloft_store_close(store, 0));
}

static void examine_both(void) {
    intercept(spoil);
    for (int tier = 0; tier < 2; tier++) examine(tiers[tier]);
}

static void run(void (*part)(void), bool may_die) {
    int status;
    const pid_t child = fork();
    if (child == 0) {
        alarm(300);
        part();
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child);
    if (status != 0 && !(may_die && status == SIGKILL)) {
        fprintf(stderr, "%s at call %d (system call %d): wait status %d\n", mode_names[mode], unlucky,
                seen->failed_call, status);
        exit(1);
    }
}

static void spoil_each_call(char **directories) {
    int jobs_with_errors = 0;
    seen = mmap(NULL, sizeof *seen, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int tier = 0; tier < 2; tier++)
        snprintf(tiers[tier], sizeof *tiers, "%s/calls%d", directories[tier], mode);
    snprintf(url, sizeof url, "%s?size=%d;%s?size=%d", tiers[0], BUDGET, tiers[1], BUDGET);
    // The last job makes fewer calls than that, and so meets no fault.
    for (unlucky = 0; unlucky == 0 || seen->calls >= unlucky; unlucky++) {
        memset(seen, 0, sizeof *seen);
        run(job, mode == DEATH);
        run(examine_both, false);
        jobs_with_errors += seen->errors > 0;
        for (int tier = 0; tier < 2; tier++) remove_tree(tiers[tier]);
    }
    CHECK(unlucky > 100 && (mode == DEATH || jobs_with_errors > 50));
    printf("%s: %d system calls; %d gave an error\n", mode_names[mode], unlucky - 1, jobs_with_errors);
    exit(0);
}

int main(int argc, char **argv) {
    // The heap then grows by brk alone, and every mapping is kvloft's or a thread's.
    CHECK(argc == 3 && mallopt(M_ARENA_MAX, 1) && mallopt(M_MMAP_MAX, 0));
    weights = argv[0];
    pid_t children[MODES];
    for (mode = 0; mode < MODES; mode++)
        if ((children[mode] = fork()) == 0) spoil_each_call(argv + 1);
    for (mode = 0; mode < MODES; mode++) expect_success(children[mode]);
    return 0;
}
