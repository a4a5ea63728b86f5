// What kvloft leaves as it is in its host: signal handlers, threads and sockets.
#include "../tests/faults/aftermath.h"

#include <signal.h>

static int open_sockets(void) {
    struct stat about;
    int count = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++)
        count += fstat(descriptor, &about) == 0 && S_ISSOCK(about.st_mode);
    return count;
}

static void no_handler_thread_or_socket_comes_unasked(const char *memory, const char *disk) {
    // The C library takes a signal of its own, above these, for its first thread.
    struct sigaction before[32], after;
    for (int number = 1; number < 32; number++) CHECK(sigaction(number, NULL, &before[number]) == 0);
    const long threads = own_status("Threads:");
    const int sockets = open_sockets();

    char rest[4096];
    snprintf(rest, sizeof rest, "fast?size=8M;%s/slow?size=8M", disk);
    kvloft_store *store = connect_to(memory, rest);
    const kvloft_field identity = {"weights", "w", 1};
    const kvloft_cache_options options = {.struct_size = sizeof options, .store = store};
    const kvloft_index_options routing = {.struct_size = sizeof routing, .block_tokens = 4};
    kvloft_cache *cache;
    kvloft_index *index;
    OK(kvloft_cache_open(&identity, 1, &options, &cache) | kvloft_index_open(&routing, &index));
    CHECK(!exists(store, "a") && own_status("Threads:") == threads);

    CHECK(put_seeded(store, "a", 4 * MIB, 1) == KVLOFT_ITEM_DONE);
    OK(kvloft_store_flush(store, 0));
    CHECK(own_status("Threads:") > threads && open_sockets() == sockets);
    for (int number = 1; number < 32; number++)
        CHECK(sigaction(number, NULL, &after) == 0 && after.sa_handler == before[number].sa_handler);
    OK(kvloft_index_close(index) | kvloft_cache_close(cache) | kvloft_store_close(store, 0));
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    no_handler_thread_or_socket_comes_unasked(argv[1], argv[2]);
    return 0;
}
