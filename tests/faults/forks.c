// fork and exit in a process whose threads are in kvloft.
#include "aftermath.h"
#include "processes.h"

#include <pthread.h>

enum { FORKS = 100, OPERATIONS = 24 };

static const char *memory;
static char stack_url[4096];
static kvloft_store *store;

static void drop_line(void *user, uint32_t level, const char *message) {
    (void)level, (void)message;
    usleep(*(const useconds_t *)user);
}

// Starts every pool of threads, and leaves the work in flight unless asked to wait.
static void submit_work(kvloft_store *to, uint64_t seed, bool waits) {
    kvloft_item *items = calloc(OPERATIONS, sizeof *items);
    char (*names)[32] = calloc(OPERATIONS, sizeof *names), *bytes = calloc(OPERATIONS, 64 * KIB);
    kvloft_op *ops[OPERATIONS];
    for (int i = 0; i < OPERATIONS; i++) {
        const uint64_t id = next_random(&seed) % 64;
        snprintf(names[i], sizeof *names, "%d", (int)id);
        items[i] = item_of(names[i], bytes + i * 64 * KIB, 64 * KIB);
        if (i % 4 == 0) fill(items[i].data, 64 * KIB, id);
        OK((i % 4 ? kvloft_store_batch_get : kvloft_store_batch_put)(to, &items[i], 1, sizeof *items, 60000,
                                                                     &ops[i]));
    }
    if (!waits) return;
    for (int i = 0; i < OPERATIONS; i++) {
        OK(finish(ops[i]).status);
        CHECK(items[i].outcome != KVLOFT_ITEM_DONE || holds(items[i].data, 64 * KIB, atoi(names[i])));
    }
    free(items), free(names), free(bytes);
}

static void *keep_working(void *unused) {
    for (uint64_t seed = 0;; seed++) submit_work(store, seed, true), usleep(1000);
    return unused;
}

// Each gap in an index's batches is logged.
static void *keep_logging(void *unused) {
    const kvloft_index_options options = {.struct_size = sizeof options, .block_tokens = 4};
    kvloft_batch_report report = {.struct_size = sizeof report};
    kvloft_index *index;
    OK(kvloft_index_open(&options, &index));
    for (;;)
        OK(kvloft_index_apply(index, (kvloft_worker){0}, KVLOFT_BATCH_NUMBERED, 3,
                              (const uint8_t *)"\x92\x00\x90", 3, &report));
    return unused;
}

static void get_busy(void) {
    static useconds_t slowly = 2000;
    pthread_t thread;
    OK(kvloft_store_connect(stack_url, NULL, &store));
    OK(kvloft_set_log(drop_line, &slowly, KVLOFT_LOG_WARNING));
    CHECK(!pthread_create(&thread, NULL, keep_working, NULL) &&
          !pthread_create(&thread, NULL, keep_logging, NULL));
    submit_work(store, 1, true);
}

static void children_of_a_busy_parent_open_their_own(void) {
    get_busy();
    for (int round = 0; round < FORKS; round++) {
        const pid_t child = fork();
        if (child == 0) {
            alarm(60);
            FAILS(kvloft_store_close(store, 0), STALE, "fork");
            OK(kvloft_store_connect(stack_url, NULL, &store));
            for (int i = 0; i < 4; i++) submit_work(store, round + i, true);
            OK(kvloft_store_close(store, 60000));
            OK(kvloft_set_log(NULL, NULL, 0));
            _exit(0);
        }
        expect_success(child);
    }
}

static void use_at_exit(void) {
    FAILS(kvloft_store_batch_get(NULL, NULL, 0, 0, 0, NULL), INVALID, "");
    submit_work(store, 2, true);
    submit_work(store, 3, false);
}

static void exit_with_work_in_flight(void) {
    get_busy();
    // Its thread-local message is gone by the time the exit handler fails again.
    FAILS(kvloft_store_flush(NULL, 0), INVALID, "NULL");
    CHECK(atexit(use_at_exit) == 0);
    submit_work(store, 4, false);
    exit(0);
}

static void in_a_process(void (*test)(void)) {
    const pid_t child = fork();
    if (child == 0) {
        alarm(300);
        test();
        _exit(0);
    }
    expect_success(child);
}

static void hold_much_and_fork(uint64_t report_to) {
    kvloft_item lent = item_of("lent", NULL, 0), reserved = item_of("reserved", NULL, 100 * KIB);
    kvloft_borrow *borrow;
    kvloft_reservation *room;
    store = connect_to(memory, "orphan");
    put_seeded(store, "lent", 100 * KIB, 1);
    OK(kvloft_store_borrow(store, &lent, sizeof lent, 0, &borrow));
    OK(kvloft_store_reserve(store, &reserved, sizeof reserved, 0, &room));
    if (fork() == 0) {
        FAILS(kvloft_borrow_release(borrow), STALE, "fork");
        FAILS(kvloft_reservation_commit(room, 0, NULL), STALE, "fork");
        const pid_t self = getpid();
        CHECK(write(report_to, &self, sizeof self) == sizeof self);
        for (;;) pause();
    }
    for (uint64_t id = 0;; id++) {
        char name[32];
        snprintf(name, sizeof name, "%" PRIu64, id);
        put_seeded(store, name, 8, 0);
    }
}

static void a_child_keeps_no_pin_or_lock_of_its_dead_parent(void) {
    int line[2];
    pid_t child;
    kvloft_store *observer = connect_to(memory, "orphan?size=1M");
    CHECK(pipe(line) == 0 && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    const pid_t parent = start(hold_much_and_fork, line[1], false);
    CHECK(read(line[0], &child, sizeof child) == sizeof child);
    freeze_with_the_lock(parent, memory, "orphan");
    CHECK(stats_of(observer).pinned_bytes >= 200 * KIB);
    kill_worker(parent);
    nothing_has_leaked(observer);
    kill_worker(child);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    memory = argv[1];
    snprintf(stack_url, sizeof stack_url, "%s/forks?size=2M;%s/forks?size=3M", memory, argv[2]);
    in_a_process(a_child_keeps_no_pin_or_lock_of_its_dead_parent);
    in_a_process(children_of_a_busy_parent_open_their_own);
    for (int round = 0; round < 10; round++) in_a_process(exit_with_work_in_flight);
    for (int tier = 1; tier < 3; tier++) nothing_has_leaked(connect_to(argv[tier], "forks"));
    return 0;
}
