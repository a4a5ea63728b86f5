// Digests of files: right, remembered, and never stale.
#include "harness.h"

#include <fcntl.h>
#include <sys/stat.h>

enum { SIZE = 8 << 20 };

static long long bytes_read(void) {
    long long count;
    FILE *io = fopen("/proc/self/io", "r");
    CHECK(io && fscanf(io, "rchar: %lld", &count) == 1);
    fclose(io);
    return count;
}

static bool file_has_digest_of(kvloft_store *store, const char *path, const void *bytes) {
    kvloft_digest of_file, of_bytes;
    OK(kvloft_digest_file(store, path, 0, &of_file));
    OK(kvloft_digest_bytes(bytes, SIZE, &of_bytes));
    return memcmp(&of_file, &of_bytes, sizeof of_file) == 0;
}

int main(int argc, char **argv) {
    kvloft_digest digest, other;
    OK(kvloft_digest_bytes(NULL, 0, &digest));
    CHECK(memcmp(digest.bytes, "\xaf\x13\x49\xb9\xf5\xf9\xa1\xa6", 8) == 0);

    CHECK(argc == 3);
    char path[4096], *bytes = filled(SIZE, 1);
    snprintf(path, sizeof path, "%s/weights é.gguf", argv[2]);
    int file = open(path, O_RDWR | O_CREAT, 0600);
    CHECK(write(file, bytes, SIZE) == SIZE);
    kvloft_store *store = connect_to(argv[1], "kv?size=1MiB");
    CHECK(file_has_digest_of(NULL, path, bytes) && file_has_digest_of(store, path, bytes));
    OK(kvloft_store_close(store, 0));

    store = connect_to(argv[1], "kv");
    long long before = bytes_read();
    CHECK(file_has_digest_of(store, path, bytes) && bytes_read() - before < SIZE / 8);

    // One byte changes between the samples, and the modification time is put back.
    for (int round = 0; round < 3; round++) {
        struct stat about;
        bytes[70000]++;
        CHECK(fstat(file, &about) == 0 && pwrite(file, bytes + 70000, 1, 70000) == 1);
        CHECK(futimens(file, (struct timespec[]){about.st_atim, about.st_mtim}) == 0);
        CHECK(file_has_digest_of(store, path, bytes));
    }

    OK(kvloft_digest_loaded_binary(store, "a string in this program", 0, &digest));
    OK(kvloft_digest_file(NULL, argv[0], 0, &other));
    CHECK(memcmp(&digest, &other, sizeof digest) == 0);
    FAILS(kvloft_digest_loaded_binary(store, &digest, 0, &digest), INVALID, "no file is loaded");
    FAILS(kvloft_digest_file(store, "/no/such/file", 0, &digest), IO, "/no/such/file");
    FAILS(kvloft_digest_file(store, argv[2], 0, &digest), INVALID, "not a regular file");
    OK(kvloft_store_close(store, 0));
    free(bytes);
    return 0;
}
