// A file system with no room left: a named error for a new store, and no harm to one that is there.
#include "harness.h"

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/resource.h>

int main(int argc, char **argv) {
    kvloft_store *other;
    CHECK(argc == 2 && mount("tmpfs", argv[1], "tmpfs", 0, "size=12m") == 0 && chdir(argv[1]) == 0);
    FAILS(kvloft_store_connect("big?size=16M", NULL, &other), NO_SPACE, "no space");
    kvloft_store *store = connect_to(".", "kv?size=8M");
    CHECK(put_seeded(store, "first", MIB, 0) == KVLOFT_ITEM_DONE);
    OK(kvloft_records_start("records", NULL));

    const int filler = open("filler", O_WRONLY | O_CREAT, 0600);
    static char page[4096];
    while (write(filler, page, sizeof page) > 0) {
    }
    FAILS(kvloft_store_connect("small?size=1M", NULL, &other), NO_SPACE, "no space");
    OK(kvloft_store_close(store, 0));
    store = connect_to(".", "kv");
    CHECK(get_seeded(store, "first", MIB, 0) == KVLOFT_ITEM_DONE);
    for (int i = 0; i < 500; i++) {
        char name[32];
        snprintf(name, sizeof name, "%d", i);
        CHECK(put_seeded(store, name, 100 * KIB, i) == KVLOFT_ITEM_DONE);
        CHECK(get_seeded(store, name, 100 * KIB, i) == KVLOFT_ITEM_DONE);
    }
    OK(kvloft_store_close(store, 0));
    OK(kvloft_records_mark("lost", NULL, 0));
    FAILS(kvloft_records_stop(0), NO_SPACE, "full");

    // The arena loses its pages, and another file takes them.
    CHECK(truncate("kv/kvloft.arena", 0) == 0);
    while (write(filler, page, sizeof page) > 0) {
    }
    FAILS(kvloft_store_connect("kv", NULL, &other), NO_SPACE, "no space");
    CHECK(ftruncate(filler, 0) == 0);
    store = connect_to(".", "kv");
    CHECK(put_seeded(store, "again", MIB, 1) == KVLOFT_ITEM_DONE);
    OK(kvloft_store_close(store, 0));

    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, MIB}) == 0);
    FAILS(kvloft_store_connect("limited?size=2M", NULL, &other), LIMIT, "ulimit -f");
    return 0;
}
