// The flight recorder as a guest: threads, fork, exit, kill -9, a file that cannot grow, and a host that has
// a SQLite of its own.
#include "harness.h"

#include <glob.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

// A static link would find this defined twice, and a dynamic one would call it.
int sqlite3_open_v2(void) { abort(); }

// A forked child has none of its parent's threads, so LeakSanitizer would count what they own as lost.
static pid_t first_process;
int __lsan_is_turned_off(void) { return getpid() != first_process; }

struct tally {
    uint64_t count, session, next;
    bool has_gaps;
};

static int32_t count_record(void *user, const kvloft_record *record) {
    struct tally *tally = user;
    CHECK(record->session >= tally->session && record->body_size > 0);
    if (record->session > tally->session) tally->next = 0;
    CHECK(record->sequence >= tally->next);
    tally->has_gaps |= record->sequence > tally->next;
    tally->session = record->session;
    tally->next = record->sequence + 1;
    tally->count++;
    return 0;
}

static struct tally records_of(const char *file, const char *kind, uint64_t session) {
    struct tally tally = {0};
    uint64_t skipped;
    OK(kvloft_records_read(file, kind, session, count_record, &tally, &skipped));
    CHECK(skipped == 0);
    return tally;
}

struct listing {
    size_t count;
    uint64_t ids[64];
    uint32_t pids[64];
};

static int32_t list_session(void *user, const kvloft_session *session) {
    struct listing *listing = user;
    CHECK(strcmp(session->version, kvloft_version()) == 0 && strstr(session->system, "linux"));
    listing->ids[listing->count] = session->id;
    listing->pids[listing->count] = session->pid;
    return ++listing->count == COUNT(listing->ids);
}

static struct listing sessions_of(const char *file) {
    struct listing listing = {0};
    uint64_t skipped;
    OK(kvloft_records_sessions(file, list_session, &listing, &skipped));
    CHECK(skipped == 0);
    return listing;
}

static uint64_t prune(const char *file, uint64_t keep) {
    uint64_t pruned;
    OK(kvloft_records_prune(file, keep, &pruned));
    return pruned;
}

static void start_full(const char *file, uint64_t max_bytes) {
    const kvloft_records_options options = {sizeof options, KVLOFT_RECORDS_FULL, NULL, max_bytes};
    OK(kvloft_records_start(file, &options));
}

// A sanitizer or an emulator has threads too, so kvloft's are told by their names.
static int kvloft_threads(void) {
    int count = 0;
    glob_t names;
    CHECK(glob("/proc/self/task/*/comm", 0, NULL, &names) == 0);
    for (size_t at = 0; at < names.gl_pathc; at++) {
        char name[16];
        FILE *file = fopen(names.gl_pathv[at], "r");
        count += file && fgets(name, sizeof name, file) && strncmp(name, "kvloft-", 7) == 0;
        if (file) fclose(file);
    }
    globfree(&names);
    return count;
}

static struct stat status_of(const char *file) {
    struct stat status;
    CHECK(stat(file, &status) == 0);
    return status;
}

static void the_variable_starts_it_and_exit_flushes(void) {
    for (int run = 0; run < 3; run++) {
        const pid_t child = fork();
        if (child == 0) {
            CHECK(setenv("KVLOFT_RECORDS", "variable", 1) == 0 && umask(0) != 0777 && kvloft_threads() == 0);
            kvloft_store *store = connect_to(".", "kv?size=1M");
            CHECK(chdir("kv") == 0);
            OK(kvloft_records_mark("run", NULL, 0));
            // The second run stores nothing, and so writes no rows.
            CHECK(put_seeded(store, run < 2 ? "a" : "b", KIB, 1) == KVLOFT_ITEM_DONE);
            exit(0);
        }
        expect_success(child);
        const struct listing listing = sessions_of("variable");
        CHECK(listing.count == (run < 2 ? 1u : 2u) &&
              records_of("variable", "mark", 0).count == listing.count);
        CHECK(run == 1 || listing.pids[listing.count - 1] == (uint32_t)child);
    }
    CHECK((status_of("variable").st_mode & 0777) == 0600 && kvloft_threads() == 0);
}

static void bad_arguments(void) {
    uint64_t count;
    kvloft_records_options options = {sizeof options, 7, NULL, 0};
    static char long_text[KVLOFT_RECORDS_MAX_TEXT + 2];
    memset(long_text, 'x', sizeof long_text - 1);
    FAILS(kvloft_records_start("unused", &options), INVALID, "level is 7");
    options = (kvloft_records_options){sizeof options, 0, NULL, 1000};
    FAILS(kvloft_records_start("unused", &options), LIMIT, "1 MiB");
    FAILS(kvloft_records_start(NULL, NULL), INVALID, "path is NULL");
    FAILS(kvloft_records_start("", NULL), INVALID, "empty");
    FAILS(kvloft_records_start("no/such", NULL), IO, "No such file");
    FAILS(kvloft_records_start("kv", NULL), INVALID, "not a regular file");
    FAILS(kvloft_records_start("kv/kvloft.table", NULL), MISMATCH, "not a records file");
    FAILS(kvloft_records_mark("", NULL, 0), INVALID, "empty");
    FAILS(kvloft_records_mark("a", long_text, 0), LIMIT, "4096");
    FAILS(kvloft_records_read("variable", "marks", 0, count_record, NULL, &count), INVALID, "mark, span");
    FAILS(kvloft_records_sessions("variable", NULL, NULL, &count), INVALID, "each is NULL");
    FAILS(kvloft_records_prune("unused", 0, &count), IO, "No such file");
    FAILS(kvloft_metrics_read(NULL, NULL), INVALID, "each is NULL");
    OK(kvloft_records_flush(0));
}

static void a_forked_child_has_a_session_of_its_own(void) {
    enum { CHILDREN = 12 };
    start_full("forks", 0);
    for (int i = 0; i < CHILDREN; i++) {
        for (int mark = 0; mark < 200; mark++) OK(kvloft_records_mark("parent", NULL, 0));
        // This sets the writer going, so that the fork meets it at work.
        kvloft_records_flush(1);
        const pid_t child = fork();
        if (child == 0) {
            if (i % 2) OK(kvloft_records_mark("child", NULL, 5));
            exit(0);
        }
        expect_success(child);
    }
    OK(kvloft_records_stop(0));
    CHECK(sessions_of("forks").count == 1 + CHILDREN / 2 &&
          records_of("forks", "span", 0).count == CHILDREN / 2);
    CHECK(records_of("forks", "mark", 0).count == 200 * CHILDREN && !records_of("forks", NULL, 0).has_gaps);
}

// A process that records until it is killed. This returns once its first records are in the file.
static pid_t start_writer(const char *file) {
    int ready[2];
    char byte = 0;
    CHECK(pipe(ready) == 0);
    const pid_t parent = getpid(), child = fork();
    if (child == 0) {
        start_full(file, 0);
        for (bool is_first = true; getppid() == parent; is_first = false) {
            for (int mark = 0; mark < 100; mark++) OK(kvloft_records_mark("writer", "at work", 0));
            OK(kvloft_records_flush(60000));
            CHECK(!is_first || write(ready[1], &byte, 1) == 1);
            usleep(2000);
        }
        _exit(1);
    }
    CHECK(close(ready[1]) == 0 && read(ready[0], &byte, 1) == 1 && close(ready[0]) == 0);
    return child;
}

static void kill_writer(pid_t child) {
    int status;
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, &status, 0) == child && WIFSIGNALED(status));
}

static void a_killed_writer_leaves_whole_records(void) {
    uint64_t seed = 1, before = 0;
    for (size_t round = 1; round <= 10; round++) {
        const pid_t child = start_writer("killed");
        usleep(next_random(&seed) % 15000);
        kill_writer(child);
        const struct tally tally = records_of("killed", NULL, 0);
        CHECK(sessions_of("killed").count == round && tally.count >= before + 100 && !tally.has_gaps);
        before = tally.count;
    }
    const off_t size = status_of("killed").st_size;
    CHECK(prune("killed", 10) == 0 && prune("killed", 3) == 7 && prune("killed", 0) == 3);
    CHECK(records_of("killed", NULL, 0).count == 0 && status_of("killed").st_size < size);
}

static void pruning_goes_on_beside_writers(void) {
    const pid_t older = start_writer("pruned"), newer = start_writer("pruned");
    const struct listing both = sessions_of("pruned");
    CHECK(both.count == 2 && both.pids[0] == (uint32_t)older && prune("pruned", 1) == 1);
    for (int round = 0; round < 3; round++) {
        for (const double start = now_ms(); records_of("pruned", NULL, both.ids[0]).count == 0; usleep(1000))
            CHECK(now_ms() < start + 20000);
        if (round == 2) kill_writer(older);
        CHECK(sessions_of("pruned").count == 1 && prune("pruned", 1) == 0);
    }
    kill_writer(newer);
    const struct tally kept = records_of("pruned", NULL, both.ids[1]);
    CHECK(kept.count >= 100 && !kept.has_gaps && records_of("pruned", NULL, 0).count == kept.count);
}

static void the_byte_limit_takes_the_oldest(void) {
    static char text[1000];
    memset(text, 'x', sizeof text - 1);
    start_full("limited", MIB);
    OK(kvloft_records_mark("of an old session", NULL, 1));
    start_full("limited", MIB);
    kvloft_store *store = connect_to(".", "kv");
    for (int round = 0; round < 10; round++) {
        for (int mark = 0; mark < 300; mark++) OK(kvloft_records_mark("filler", text, 0));
        OK(kvloft_records_flush(60000));
        CHECK(status_of("limited").st_size <= (off_t)MIB && records_of("limited", "tier", 0).count == 1);
    }
    const struct tally kept = records_of("limited", "mark", 0);
    CHECK(kept.count > 400 && kept.next > 3000 && sessions_of("limited").count == 1);

    CHECK(unlink("limited") == 0);
    OK(kvloft_records_mark("after the file was deleted", NULL, 0));
    OK(kvloft_records_stop(0));
    CHECK(records_of("limited", "mark", sessions_of("limited").ids[0]).count == 1);
    CHECK(records_of("limited", "tier", 0).count == 1);
    OK(kvloft_store_close(store, 0));
}

static void a_file_that_cannot_grow_costs_records_only(void) {
    kvloft_store *store = connect_to(".", "kv");
    struct rlimit usual;
    start_full("stunted", 0);
    CHECK(getrlimit(RLIMIT_FSIZE, &usual) == 0);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, usual.rlim_max}) == 0);
    for (int mark = 0; mark < 50000; mark++) OK(kvloft_records_mark("too much", NULL, 0));
    CHECK(kvloft_records_flush(60000) != KVLOFT_OK || records_of("stunted", "mark", 0).count < 50000);
    CHECK(get_seeded(store, "a", KIB, 1) == KVLOFT_ITEM_DONE && setrlimit(RLIMIT_FSIZE, &usual) == 0);
    OK(kvloft_records_mark("room again", NULL, 1));
    OK(kvloft_records_stop(0));
    CHECK(records_of("stunted", "span", 0).count == 1 && records_of("stunted", NULL, 0).has_gaps);
    OK(kvloft_store_close(store, 0));
}

int main(int argc, char **argv) {
    first_process = getpid();
    CHECK(argc > 1);
    mkdir(argv[1], 0700);
    CHECK(chdir(argv[1]) == 0);
    the_variable_starts_it_and_exit_flushes();
    bad_arguments();
    // qemu-user aborts when the child of a process with threads starts one.
    if (!getenv("QEMU_LD_PREFIX")) a_forked_child_has_a_session_of_its_own();
    a_killed_writer_leaves_whole_records();
    pruning_goes_on_beside_writers();
    the_byte_limit_takes_the_oldest();
    a_file_that_cannot_grow_costs_records_only();
    return 0;
}
