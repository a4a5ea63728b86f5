// A writer dies after each of its changes to the table. It is stepped an instruction at a time, and the files
// are noted whenever the table differs. Each such image is then put back, as its death would have left it.
#include "aftermath.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/ptrace.h>

enum { PAGE = 4096, OLD = 11, OBJECTS = OLD + 3, SIZE = 3 * PAGE + 1, MOST_IMAGES = 4000 };
enum { TABLE, ARENA, FILES };
static const char *const names[OBJECTS] = {"a", "b", "c", "d", "e", "f", "g",
                                           "h", "i", "j", "k", "x", "y", "z"};

static const char *directory;
static struct {
    char *bytes;
    size_t size;
    char *images[MOST_IMAGES];
} files[FILES];

// Chains of three, and groups of two.
static kvloft_item item_at(int id) {
    kvloft_item item = item_of(names[id], filled(SIZE, id), SIZE);
    item.parent = id % 3 ? names[id - 1] : NULL;
    item.group = id % 6 > 3 ? names[id - id % 2] : NULL;
    return item;
}

// It evicts, commits, aborts, purges what is borrowed, and lets go of that.
static void write_while_traced(void) {
    kvloft_store *store = connect_to(directory, "steps");
    kvloft_item items[] = {item_at(OLD), item_at(OLD + 1), item_at(OLD + 2)};
    kvloft_reservation *room;
    kvloft_borrow *borrow;
    CHECK(ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0 && raise(SIGSTOP) == 0);
    OK(kvloft_store_batch_put(store, items, 2, sizeof *items, 60000, NULL));
    OK(kvloft_store_reserve(store, &items[2], sizeof *items, 60000, &room));
    OK(kvloft_reservation_abort(room));
    OK(kvloft_store_borrow(store, &items[1], sizeof *items, 60000, &borrow));
    CHECK(room && borrow && purge_prefix(store, items[1].name) == 1);
    OK(kvloft_borrow_release(borrow));
    _exit(0);
}

static void map_file(int file, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/steps/kvloft.%s", directory, name);
    const int descriptor = open(path, O_RDWR);
    files[file].size = lseek(descriptor, 0, SEEK_END);
    files[file].bytes = mmap(NULL, files[file].size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    CHECK(files[file].bytes != MAP_FAILED && close(descriptor) == 0);
}

static int note_images(void) {
    int status, count = 0;
    const pid_t writer = fork();
    if (writer == 0) write_while_traced();
    while (waitpid(writer, &status, 0) == writer && WIFSTOPPED(status)) {
        CHECK(WSTOPSIG(status) == SIGSTOP || WSTOPSIG(status) == SIGTRAP);
        if (count == 0 ||
            memcmp(files[TABLE].images[count - 1], files[TABLE].bytes, files[TABLE].size) != 0) {
            CHECK(count < MOST_IMAGES);
            for (int file = 0; file < FILES; file++)
                files[file].images[count] =
                    memcpy(malloc(files[file].size), files[file].bytes, files[file].size);
            count++;
        }
        CHECK(ptrace(PTRACE_SINGLESTEP, writer, NULL, NULL) == 0);
    }
    CHECK(status == 0);
    return count;
}

static void refuse_damage(void *image, uint32_t level, const char *message) {
    (void)level;
    check_at(false, message, "image", *(int *)image);
}

// A later rebuild would hide a wrong count of free pages, so their use comes before any large put.
static void examine(int image) {
    kvloft_store *store = connect_to(directory, "steps");
    const kvloft_stats before = stats_of(store);
    uint64_t hits = 0;
    for (uint64_t page = 0; page < before.free_bytes / PAGE; page++) {
        char name[32];
        snprintf(name, sizeof name, "page %" PRIu64, page);
        CHECK(put_seeded(store, name, PAGE, page) == KVLOFT_ITEM_DONE);
    }
    for (int id = 0; id < OBJECTS; id++) hits += get_seeded(store, names[id], SIZE, id) == KVLOFT_ITEM_DONE;
    check_at(hits == before.objects && stats_of(store).free_bytes == 0, "the free room is all there", "image",
             image);
    nothing_has_leaked(store);
    OK(kvloft_store_close(store, 0));
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    directory = argv[1];
    kvloft_store *store = connect_to(directory, "steps?size=256KiB&objects=64");
    for (int id = 0; id < OLD; id++) {
        kvloft_item item = item_at(id);
        OK(kvloft_store_batch_put(store, &item, 1, sizeof item, 0, NULL));
        free(item.data);
    }
    CHECK(stats_of(store).free_bytes < 2 * SIZE);
    OK(kvloft_store_close(store, 0));
    map_file(TABLE, "table");
    map_file(ARENA, "arena");

    int image;
    const int count = note_images();
    CHECK(count > 100);
    OK(kvloft_set_log(refuse_damage, &image, KVLOFT_LOG_WARNING));
    for (image = 0; image < count; image++) {
        for (int file = 0; file < FILES; file++)
            memcpy(files[file].bytes, files[file].images[image], files[file].size);
        examine(image);
    }
    printf("%d deaths\n", count);
    return 0;
}
