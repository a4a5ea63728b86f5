// What must hold of a store and of a process, whatever went wrong.
#ifndef AFTERMATH_H
#define AFTERMATH_H

#include "../../c_tests/harness.h"

#include <dirent.h>
#include <ftw.h>
#include <inttypes.h>
#include <sys/stat.h>

// `store` is the only handle, no pin is left, and one object can take all the room. It is left empty.
static inline void nothing_has_leaked(kvloft_store *store) {
    const kvloft_stats stats = stats_of(store);
    CHECK(stats.handles == 1 && stats.pinned_bytes == 0);
    purge_prefix(store, "all");
    CHECK(put_seeded(store, "all", stats.capacity_bytes, 1) == KVLOFT_ITEM_DONE);
    CHECK(get_seeded(store, "all", stats.capacity_bytes, 1) == KVLOFT_ITEM_DONE);
    CHECK(purge_prefix(store, "") == 1);
}

static inline uint64_t bytes_on_device(const char *directory) {
    DIR *files = opendir(directory);
    uint64_t bytes = 0;
    struct stat about;
    CHECK(files);
    for (struct dirent *file; (file = readdir(files));)
        if (strcmp(file->d_name, "..") != 0 && fstatat(dirfd(files), file->d_name, &about, 0) == 0)
            bytes += about.st_blocks * 512;
    closedir(files);
    return bytes;
}

static inline int open_descriptors(void) {
    DIR *files = opendir("/proc/self/fd");
    int count = 0;
    CHECK(files);
    while (readdir(files)) count++;
    closedir(files);
    // Less the two dots, and the listing's own.
    return count - 3;
}

// A number from /proc/self/status, such as "Threads:".
static inline long own_status(const char *field) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    CHECK(status);
    do CHECK(fgets(line, sizeof line, status));
    while (strncmp(line, field, strlen(field)) != 0);
    fclose(status);
    return atol(line + strlen(field));
}

static inline int remove_one(const char *path, const struct stat *about, int kind, struct FTW *walk) {
    (void)about, (void)kind, (void)walk;
    return remove(path);
}

static inline void remove_tree(const char *path) { nftw(path, remove_one, 8, FTW_DEPTH | FTW_PHYS); }

#endif
