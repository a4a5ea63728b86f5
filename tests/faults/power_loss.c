// Power loss on a disk. usage: power_loss MEMORY_DIRECTORY DISK_DIRECTORY LIVES SEED
//
// A life is some work, during which the files are noted at each system call and after each step. A crash at
// any of those moments leaves each sector, length and file name as it was at any moment since its last sync.
// So writes are dropped, torn and reordered. The next life starts from one such crash.
#include "aftermath.h"
#include "intercept.h"

#include <fcntl.h>
#include <sys/mman.h>

#define OPTIONS "?size=384K&objects=40&daily_writes=1T"
static const char *const files[] = {"kvloft.format", "kvloft.format.new", "kvloft.table", "kvloft.arena"};
enum { FILES = 4, NAMES = 60, TENANTS = 6, STEPS = 80, MAX_MOMENTS = 1000, FILE_BYTES = 384 << 10 };

typedef struct {
    struct {
        ino_t inode;
        size_t size;
        char *bytes;
    } files[FILES];
    // What a sync at this moment made safe.
    ino_t synced;
    // For each tenant, the step of its last purge that had returned.
    uint64_t purged_at[TENANTS];
} Moment;

static char live[1024];
static Moment moments[MAX_MOMENTS];
static int n_moments;
static uint64_t seed;
// What outlasts a life.
static struct {
    uint64_t step, purged_at[TENANTS], crashes, hits, damaged;
} *story;

static void note(ino_t synced) {
    CHECK(n_moments < MAX_MOMENTS);
    Moment *now = &moments[n_moments++];
    now->synced = synced;
    memcpy(now->purged_at, story->purged_at, sizeof now->purged_at);
    for (int i = 0; i < FILES; i++) {
        char path[4096];
        struct stat about;
        snprintf(path, sizeof path, "%s/%s", live, files[i]);
        const int file = open(path, O_RDONLY);
        if (file < 0) continue;
        CHECK(fstat(file, &about) == 0 && about.st_size <= FILE_BYTES);
        char *bytes = malloc(about.st_size);
        CHECK(read(file, bytes, about.st_size) == about.st_size);
        const Moment *before = n_moments > 1 ? now - 1 : NULL;
        const bool is_known = before && before->files[i].inode == about.st_ino;
        if (is_known && before->files[i].size == (size_t)about.st_size &&
            memcmp(before->files[i].bytes, bytes, about.st_size) == 0) {
            free(bytes);
            bytes = before->files[i].bytes;
        }
        now->files[i].inode = about.st_ino, now->files[i].size = about.st_size, now->files[i].bytes = bytes;
        // One descriptor stays open, so that no later file gets this inode's number.
        if (is_known) close(file);
    }
}

static int watch(const struct seccomp_data *call) {
    struct stat about = {0};
    const bool is_sync = call->nr == SYS_fdatasync || call->nr == SYS_fsync;
    CHECK(!is_sync || fstat(call->args[0], &about) == 0);
    note(about.st_ino);
    return is_sync ? 0 : PASS;
}

static size_t size_at(uint64_t step) { return 1 + next_random(&step) % (step % 8 ? 9000 : 60000); }

static void name_of(char name[32], int id) { snprintf(name, 32, "t%d/%d", id % TENANTS, id); }

// A name gets other bytes each time, and its metadata says at which step.
static void *work(void *unused) {
    kvloft_store *store;
    char url[4096];
    snprintf(url, sizeof url, "%s" OPTIONS, live);
    note(0);
    intercept(watch);
    OK(kvloft_store_connect(url, NULL, &store));
    for (int steps = 0; steps < STEPS; steps++) {
        const uint64_t step = ++story->step;
        const int id = next_random(&seed) % NAMES;
        char name[32], parent[32];
        if (next_random(&seed) % 16 == 0) {
            snprintf(name, sizeof name, "t%d/", id % TENANTS);
            purge_prefix(store, name);
            story->purged_at[id % TENANTS] = step;
        } else {
            name_of(name, id);
            name_of(parent, id - TENANTS);
            kvloft_item item = item_of(name, filled(size_at(step), step), size_at(step));
            item.parent = id / TENANTS % 3 ? parent : NULL;
            item.group = id < 4 ? "group" : NULL;
            memcpy(item.metadata, &step, item.metadata_size = sizeof step);
            OK(kvloft_store_batch_put(store, &item, 1, sizeof item, 0, NULL));
            free(item.data);
        }
        // A call that does nothing, for `watch` to note.
        getppid();
    }
    OK(kvloft_store_close(store, 0));
    return unused;
}

// The first moment whose state a crash at `last` may leave of a file or directory.
static int last_sync(ino_t inode, int last) {
    while (last > 0 && moments[last].synced != inode) last--;
    return last;
}

// Most crashes lose little, so the newest state is as likely as all the others together.
static const Moment *moment_in(int first, int last) {
    const uint64_t draw = next_random(&seed);
    return &moments[draw & 1 ? last : draw % 8 == 0 ? first : first + (int)(draw / 8 % (last - first + 1))];
}

static size_t read_at(const Moment *moment, ino_t inode, const char **bytes) {
    for (int i = 0; i < FILES; i++)
        if (moment->files[i].inode == inode) return *bytes = moment->files[i].bytes, moment->files[i].size;
    return 0;
}

static void crash(int last, const char *directory) {
    static const size_t units[] = {512, 4096, 4096, FILE_BYTES};
    static char image[FILE_BYTES];
    struct stat about;
    CHECK(stat(live, &about) == 0 && mkdir(directory, 0700) == 0);
    for (int i = 0; i < FILES; i++) {
        const ino_t inode = moment_in(last_sync(about.st_ino, last), last)->files[i].inode;
        if (!inode) continue;
        const int first = last_sync(inode, last);
        const char *bytes;
        const size_t size = read_at(moment_in(first, last), inode, &bytes);
        const size_t unit = units[next_random(&seed) % COUNT(units)];
        memset(image, 0, sizeof image);
        for (size_t at = 0; at < size; at += unit) {
            const size_t then = read_at(moment_in(first, last), inode, &bytes);
            if (at < then) memcpy(image + at, bytes + at, then - at < unit ? then - at : unit);
        }
        char path[4096];
        snprintf(path, sizeof path, "%s/%s", directory, files[i]);
        const int file = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
        CHECK(write(file, image, size) == (ssize_t)size && close(file) == 0);
    }
}

static void examine(const char *directory, const Moment *at) {
    kvloft_store *store = connect_to(directory, OPTIONS);
    for (int id = 0; id < NAMES; id++) {
        char name[32];
        uint64_t step;
        name_of(name, id);
        kvloft_item item = item_of(name, NULL, 0);
        OK(kvloft_store_batch_exists(store, &item, 1, sizeof item, 0, NULL));
        if (item.outcome != KVLOFT_ITEM_DONE) continue;
        memcpy(&step, item.metadata, sizeof step);
        CHECK(step > at->purged_at[id % TENANTS] && item.object_size == size_at(step));
        const uint32_t outcome = get_seeded(store, name, size_at(step), step);
        story->hits += outcome == KVLOFT_ITEM_DONE;
        story->damaged += outcome == KVLOFT_ITEM_DAMAGED;
    }
    nothing_has_leaked(store);
    OK(kvloft_store_close(store, 0));
    story->crashes++;
}

static void live_and_crash(const char *memory, const char *disk) {
    pthread_t worker;
    char image[2048];
    CHECK(pthread_create(&worker, NULL, work, NULL) == 0 && pthread_join(worker, NULL) == 0);
    const int end = n_moments;
    for (int last = 0; last < end; last++) {
        snprintf(image, sizeof image, "%s/crashed", last % 64 == 63 ? disk : memory);
        crash(last, image);
        examine(image, &moments[last]);
        remove_tree(image);
    }
    const int last = next_random(&seed) % end;
    snprintf(image, sizeof image, "%s/next", disk);
    crash(last, image);
    memcpy(story->purged_at, moments[last].purged_at, sizeof story->purged_at);
    remove_tree(live);
    CHECK(rename(image, live) == 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 5);
    story = mmap(NULL, sizeof *story, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    snprintf(live, sizeof live, "%s/live", argv[2]);
    uint64_t seeds = atoll(argv[4]);
    for (int life = 0; life < atoi(argv[3]); life++) {
        if (life % 8 == 0) remove_tree(live);
        seed = next_random(&seeds);
        const pid_t child = fork();
        if (child == 0) {
            live_and_crash(argv[1], argv[2]);
            _exit(0);
        }
        expect_success(child);
    }
    remove_tree(live);
    CHECK(story->hits > story->crashes && story->damaged > 0);
    printf("power losses: %" PRIu64 "; objects that survived: %" PRIu64 "; found damaged: %" PRIu64 "\n",
           story->crashes, story->hits, story->damaged);
    return 0;
}
