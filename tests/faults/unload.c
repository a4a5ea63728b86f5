// dlclose while kvloft's threads work. This program is not linked to the library.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <kvloft/kvloft.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))
#define CALL(name) (__extension__(__typeof__(&kvloft_##name)) dlsym(library, "kvloft_" #name))

enum { READS = 2000, BYTES = 1 << 20 };

int main(int argc, char **argv) {
    static char url[4096], stored[BYTES] = "bytes", read_back[BYTES];
    static kvloft_item gets[READS];
    void *library = dlopen(KVLOFT_LIBRARY, RTLD_NOW);
    REQUIRE(argc == 3 && library);
    snprintf(url, sizeof url, "%s/unload?size=4M", argv[1]);

    kvloft_store *store;
    kvloft_op *op;
    kvloft_item put = {.name = "a", .data = stored, .size = BYTES};
    for (int i = 0; i < READS; i++) gets[i] = (kvloft_item){.name = "a", .data = read_back, .size = BYTES};
    REQUIRE(CALL(store_connect)(url, NULL, &store) == KVLOFT_OK);
    REQUIRE(CALL(store_batch_put)(store, &put, 1, sizeof put, 0, NULL) == KVLOFT_OK);
    REQUIRE(CALL(store_batch_get)(store, gets, READS, sizeof *gets, 60000, &op) == KVLOFT_OK);
    REQUIRE(dlclose(library) == 0 && dlopen(KVLOFT_LIBRARY, RTLD_NOW | RTLD_NOLOAD) == library);
    REQUIRE(dlclose(library) == 0);

    // The fork handlers are the library's code too.
    int status;
    if (fork() == 0) _exit(0);
    REQUIRE(wait(&status) > 0 && status == 0);

    kvloft_op_state state = {.struct_size = sizeof state};
    REQUIRE((library = dlopen(KVLOFT_LIBRARY, RTLD_NOW)));
    REQUIRE(CALL(op_wait)(op, 60000, &state) == KVLOFT_OK && state.retired && state.status == KVLOFT_OK);
    REQUIRE(gets[READS - 1].outcome == KVLOFT_ITEM_DONE && memcmp(stored, read_back, BYTES) == 0);
    REQUIRE(CALL(op_free)(op) == KVLOFT_OK && CALL(store_close)(store, 0) == KVLOFT_OK &&
            dlclose(library) == 0);
    return 0;
}
