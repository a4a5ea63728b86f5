// A real valkey-server that is killed, frozen, filled and tampered with. SIGPIPE keeps its default action.
#include "servers.h"

#include <fcntl.h>
#include <pthread.h>

#define URL "redis://:s3cr%40t@127.0.0.1:7001"

static pid_t server;

static void start(void) {
    server = start_server(
        "exec \"$VALKEY_SERVER\" --port 7001 --bind 127.0.0.1 --save '' --requirepass s3cr@t >/dev/null",
        7001);
}
static void end(void) { stop(server); }

// Sends an inline command, and gives the start of its reply.
static const char *command(const char *line) {
    static char reply[256];
    FILE *stream = fdopen(dial(7001), "r");
    dprintf(fileno(stream), "AUTH s3cr@t\r\n%s\r\n", line);
    CHECK(fgets(reply, sizeof reply, stream) && fgets(reply, sizeof reply, stream) && reply[0] != '-');
    fclose(stream);
    return reply;
}

static void refuse_a_password(void *user, uint32_t level, const char *message) {
    CHECK(!strstr(message, "s3cr"));
    *(int *)user += level == KVLOFT_LOG_WARNING;
}

static void passwords_databases_and_expiry(void) {
    kvloft_store *store;
    FAILS(kvloft_store_connect("redis://127.0.0.1:7001", NULL, &store), INVALID, "needs a password");
    FAILS(kvloft_store_connect("redis://:s3cr-wrong@127.0.0.1:7001", NULL, &store), INVALID, "refused");
    CHECK(!strstr(kvloft_last_error(), "s3cr"));
    FAILS(kvloft_store_connect(URL "/99", NULL, &store), INVALID, "no database 99");

    command("ACL SETUSER engine on >other ~kvloft1/* +@read +@write +ping +select");
    kvloft_store *third = connect_to_argument("redis://engine:other@127.0.0.1:7001/3");
    store = connect_to_argument(URL "?expiry=1h");
    CHECK(can_put(third, "name") && !exists(store, "name") && can_put(store, "name"));
    const int seconds = atoi(command("TTL kvloft1/name") + 1);
    CHECK(seconds > 3500 && seconds <= 3600);
    command("SET another-programs-key 1");
    CHECK(purge_prefix(store, "") == 1 && exists(third, "name") && atoi(command("DBSIZE") + 1) == 1);
    OK(kvloft_store_close(store, 0) | kvloft_store_close(third, 0));
}

static void tampering_is_found(kvloft_store *store) {
    const char *tampers[] = {
        "SETRANGE kvloft1/a 5000 xyz",
        "SETRANGE kvloft1/a 17 x",
        "APPEND kvloft1/a x",
        "SET kvloft1/a short",
        "COPY kvloft1/b kvloft1/a REPLACE",
        "EVAL \"redis.call('DEL', KEYS[1]) redis.call('SADD', KEYS[1], 1)\" 1 kvloft1/a"};
    put_seeded(store, "b", 10000, 2);
    for (size_t i = 0; i < COUNT(tampers); i++) {
        CHECK(put_seeded(store, "a", 10000, 1) == KVLOFT_ITEM_DONE &&
              get_seeded(store, "a", 10000, 1) == KVLOFT_ITEM_DONE);
        command(tampers[i]);
        CHECK(get_seeded(store, "a", 10000, 1) == KVLOFT_ITEM_DAMAGED && !exists(store, "a"));
    }
}

static void a_full_server_has_no_room(kvloft_store *store) {
    command("CONFIG SET maxmemory 8mb");
    uint32_t outcome = KVLOFT_ITEM_DONE;
    for (int i = 0; outcome == KVLOFT_ITEM_DONE; i++) {
        char name[16];
        snprintf(name, sizeof name, "fill/%d", i);
        outcome = put_seeded(store, name, MIB, i);
        CHECK(i < 10);
    }
    CHECK(outcome == KVLOFT_ITEM_NO_ROOM && !stats_of(store).is_down &&
          get_seeded(store, "fill/0", MIB, 0) == KVLOFT_ITEM_DONE);
    CHECK(put_seeded(store, "fill/0", MIB, 0) == KVLOFT_ITEM_DONE);
    command("CONFIG SET maxmemory 0");
    purge_prefix(store, "");
}

static void a_dropped_connection_is_made_again(kvloft_store *store) {
    command("CLIENT KILL TYPE normal");
    CHECK(put_seeded(store, "large", 8 * MIB, 1) == KVLOFT_ITEM_DONE);
}

static void *purge_all(void *store) { return purge_prefix(store, ""), NULL; }

static void a_pull_into_a_slower_tier_does_not_undo_a_purge(kvloft_store *remote) {
    char url[4096];
    snprintf(url, sizeof url, "%s;file://%s/slower?size=1M", URL, getenv("SCRATCH"));
    kvloft_store *stack = connect_to_argument(url);
    kvloft_item item = item_of("pulled", NULL, 0);
    kvloft_borrow *borrow;
    pthread_t purger;
    CHECK(can_put(remote, "pulled"));
    // The purge gets through the directory, and waits for the server, which still answers reads.
    command("CLIENT PAUSE 500 WRITE");
    CHECK(pthread_create(&purger, NULL, purge_all, stack) == 0 && usleep(100000) == 0);
    OK(kvloft_store_borrow(stack, &item, sizeof item, 0, &borrow));
    CHECK(pthread_join(purger, NULL) == 0 && !exists(stack, "pulled"));
    OK(kvloft_borrow_release(borrow) | kvloft_store_close(stack, 0));
}

static void a_put_that_timed_out_does_not_undo_a_purge(void) {
    // With no password to send first, the purge overtakes the rest of the put.
    command("CONFIG SET requirepass \"\"");
    kvloft_store *store = connect_to_argument("redis://127.0.0.1:7001");
    kvloft_item item = item_of("late", filled(MIB, 1), MIB);
    pthread_t purger;
    freeze(server);
    FAILS(kvloft_store_batch_put(store, &item, 1, sizeof item, 100, NULL), TIMEOUT, "redis://");
    CHECK(pthread_create(&purger, NULL, purge_all, store) == 0 && usleep(100000) == 0);
    thaw(server);
    CHECK(pthread_join(purger, NULL) == 0 && usleep(200000) == 0 && purge_prefix(store, "late") == 0);
    OK(kvloft_store_close(store, 0));
    command("CONFIG SET requirepass s3cr@t");
    free(item.data);
}

static void a_digest_keeps_its_timeout(void) {
    kvloft_store *store = connect_to_argument(URL);
    kvloft_digest digest;
    freeze(server);
    const double start = now_ms();
    FAILS(kvloft_digest_file(store, getenv("VALKEY_SERVER"), 100, &digest), TIMEOUT, "100ms");
    CHECK(now_ms() - start < 4000);
    thaw(server);
    OK(kvloft_store_close(store, 0));
}

static void short_timeouts_open_the_breaker_too(void) {
    kvloft_store *stack = stack_over(URL);
    freeze(server);
    for (int i = 0; i < 8; i++) failed_query(stack, 50);
    CHECK(tier_stats(stack, 1).is_down);
    thaw(server);
    OK(kvloft_store_close(stack, 0));
}

static void a_patient_purge_does_not_wait_for_a_tier_that_is_down(void) {
    kvloft_store *store;
    OK(kvloft_store_connect(
        URL, &(kvloft_store_options){.struct_size = sizeof(kvloft_store_options), .timeout_ms = 300},
        &store));
    freeze(server);
    CHECK(failed_query(store, 300) == KVLOFT_ERROR_TIMEOUT && stats_of(store).is_down);
    kvloft_purge_request purge = {.struct_size = sizeof purge, .prefix = "", .timeout_ms = 30000};
    FAILS(kvloft_store_purge(store, &purge, NULL), TIMEOUT, "7001: the timeout of 300ms");
    thaw(server);
    OK(kvloft_store_close(store, 0));
}

static void nothing_waits_behind_a_frozen_server(void) {
    enum { N = 40 };
    kvloft_store *store = connect_to_argument(URL), *stack = stack_over(URL);
    char *bytes = filled(16 * MIB, 1), byte;
    kvloft_item puts[N], put = item_of("late", "1", 1), get = item_of("near", &byte, 1);
    kvloft_op *ops[N], *op;
    CHECK(can_put(stack, "near"));
    freeze(server);
    for (int i = 0; i < N; i++) {
        // Too large for the directory, so each waits for the server.
        puts[i] = item_of("far", bytes, 16 * MIB);
        OK(kvloft_store_batch_put(stack, &puts[i], 1, sizeof *puts, 600000, &ops[i]));
    }
    OK(kvloft_store_batch_get(stack, &get, 1, sizeof get, 0, &op));
    CHECK(finish(op).status == KVLOFT_OK && get.outcome == KVLOFT_ITEM_DONE);
    OK(kvloft_store_batch_put(stack, &put, 1, sizeof put, 20, &op));
    CHECK(finish(op).status == KVLOFT_ERROR_TIMEOUT && put.outcome == KVLOFT_ITEM_FAILED);
    for (int i = N - 1; i >= 0; i--)
        CHECK(kvloft_op_cancel(ops[i]) == KVLOFT_OK && finish(ops[i]).status == KVLOFT_ERROR_CANCELLED);

    CHECK(can_put(stack, "never flushed"));
    FAILS(kvloft_store_close(stack, 50), TIMEOUT, "writes have not finished");

    // The server dies in the middle of a send.
    OK(kvloft_store_batch_put(store, puts, 1, sizeof *puts, 0, &op));
    usleep(100000);
    end();
    CHECK(finish(op).status == KVLOFT_ERROR_IO);
    OK(kvloft_store_close(store, 0));
    free(bytes);
}

static void a_read_does_not_wait_to_promote(void) {
    const size_t size = 128 * MIB;
    const char *memory = getenv("SCRATCH");
    char text[8192];
    kvloft_store *slow = connect_to(memory, "below?size=140M");
    snprintf(text, sizeof text, "above?size=140M;%s/below", memory);
    kvloft_store *stack = connect_to(memory, text);
    kvloft_item item = item_of("a", filled(size, 1), size);
    OK(kvloft_store_batch_put(slow, &item, 1, sizeof item, 0, NULL));

    // As a frozen writer leaves it: a token in the lock word, and a lock on that token's byte.
    snprintf(text, sizeof text, "%s/above/kvloft.table", memory);
    const int table = open(text, O_RDWR);
    const uint32_t token = 1;
    struct flock byte = {.l_type = F_WRLCK, .l_start = 1024 + token, .l_len = 1};
    CHECK(fcntl(table, F_OFD_SETLK, &byte) == 0 && write(table, &token, sizeof token) == sizeof token);
    // To wait as long as the copy may take would be a second each time.
    double best = 1e9;
    for (int i = 0; i < 5 && best > 900; i++) {
        const double start = now_ms();
        OK(kvloft_store_batch_get(stack, &item, 1, sizeof item, 0, NULL));
        best = now_ms() - start;
    }
    CHECK(best <= 900 && item.outcome == KVLOFT_ITEM_DONE && stats_of(stack).objects == 0);
    OK(close(table) | kvloft_store_close(stack, 0) | kvloft_store_close(slow, 0));
    free(item.data);
}

static long mebibytes_sent(void) {
    char line[256];
    long bytes = -1;
    FILE *stream = fdopen(dial(7001), "r");
    dprintf(fileno(stream), "AUTH s3cr@t\r\nINFO stats\r\n");
    while (bytes < 0 && fgets(line, sizeof line, stream)) sscanf(line, "total_net_output_bytes:%ld", &bytes);
    fclose(stream);
    return bytes / MIB;
}

static void *borrow_shared(void *store) {
    kvloft_item item = item_of("shared", NULL, 0);
    kvloft_borrow *borrow;
    OK(kvloft_store_borrow(store, &item, sizeof item, 0, &borrow));
    CHECK(borrow);
    return borrow;
}

static void requests_for_one_object_share_a_pull(kvloft_store *server_only) {
    char url[4096];
    snprintf(url, sizeof url, "%s/pulled?size=16MiB;%s", getenv("SCRATCH"), URL);
    kvloft_store *stores[] = {server_only, connect_to_argument(url)};
    put_seeded(server_only, "shared", 4 * MIB, 1);
    for (size_t i = 0; i < COUNT(stores); i++) {
        pthread_t threads[6];
        void *borrows[COUNT(threads)];
        const long before = mebibytes_sent();
        for (size_t at = 0; at < COUNT(threads); at++)
            pthread_create(&threads[at], NULL, borrow_shared, stores[i]);
        for (size_t at = 0; at < COUNT(threads); at++) pthread_join(threads[at], &borrows[at]);
        CHECK(mebibytes_sent() - before >= 4 && mebibytes_sent() - before <= 5);
        for (size_t at = 0; at < COUNT(threads); at++) OK(kvloft_borrow_release(borrows[at]));
    }
    OK(kvloft_store_close(stores[1], 0));
    CHECK(purge_prefix(server_only, "shared") == 1);
}

int main(void) {
    static int warnings;
    OK(kvloft_set_log(refuse_a_password, &warnings, KVLOFT_LOG_DEBUG));
    stores_outlive_their_server(URL, start, end);
    start();
    passwords_databases_and_expiry();
    kvloft_store *store = connect_to_argument(URL);
    tampering_is_found(store);
    a_full_server_has_no_room(store);
    requests_for_one_object_share_a_pull(store);
    a_dropped_connection_is_made_again(store);
    a_pull_into_a_slower_tier_does_not_undo_a_purge(store);
    a_put_that_timed_out_does_not_undo_a_purge();
    OK(kvloft_store_close(store, 0));
    a_stack_outlives_a_frozen_server(URL, server);
    a_digest_keeps_its_timeout();
    short_timeouts_open_the_breaker_too();
    a_patient_purge_does_not_wait_for_a_tier_that_is_down();
    nothing_waits_behind_a_frozen_server();
    a_read_does_not_wait_to_promote();
    CHECK(warnings > 0);
    return 0;
}
