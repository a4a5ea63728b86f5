// A host that links another Rust static library and its own SQLite. No copy may stand in for another.
#include "../../c_tests/harness.h"

#include <sqlite3.h>

void neighbour_start(void);
uint32_t neighbour_panic(void);

static int32_t count_record(void *count, const kvloft_record *record) {
    *(int *)count += record->body_size > 0;
    return 0;
}

int main(int argc, char **argv) {
    char records[4096];
    int count = 0;
    CHECK(argc == 2);
    neighbour_start();
    kvloft_store *store = connect_to(argv[1], "kv?size=1M");
    snprintf(records, sizeof records, "%s/records.db", argv[1]);
    const kvloft_records_options options = {.struct_size = sizeof options, .level = KVLOFT_RECORDS_FULL};
    OK(kvloft_records_start(records, &options));
    CHECK(neighbour_panic() == 1 && put_seeded(store, "a", 100, 1) == KVLOFT_ITEM_DONE);
    OK(kvloft_records_stop(0));
    OK(kvloft_records_read(records, NULL, 0, count_record, &count, &(uint64_t){0}));
    CHECK(count > 0 && sqlite3_memory_highwater(0) == 0);

    sqlite3 *own;
    CHECK(strcmp(sqlite3_sourceid(), SQLITE_SOURCE_ID) == 0 && sqlite3_open(records, &own) == SQLITE_OK);
    CHECK(sqlite3_exec(own, "PRAGMA integrity_check", NULL, NULL, NULL) == SQLITE_OK);
    CHECK(sqlite3_memory_highwater(0) > 0 && sqlite3_close(own) == SQLITE_OK);
    CHECK(neighbour_panic() == 2 && get_seeded(store, "a", 100, 1) == KVLOFT_ITEM_DONE);
    OK(kvloft_store_close(store, 0));
    return 0;
}
