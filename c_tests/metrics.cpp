// The counters of each part, and the C++ wrappers of the recorder. With a third argument, it writes the
// Prometheus text and the values there, for tests/records.
#include <fstream>

#include "resident.h"

namespace {

using Labels = std::map<std::string, std::string>;

// The sum of a metric's series that have these labels.
uint64_t count(const std::string &name, const Labels &labels = {}) {
    uint64_t sum = 0, series = 0;
    for (const auto &metric : kvloft::metrics()) {
        if (metric.name != "kvloft_" + name) continue;
        if (!std::includes(metric.labels.begin(), metric.labels.end(), labels.begin(), labels.end()))
            continue;
        sum += metric.value, series++;
    }
    CHECK(series > 0);
    return sum;
}

size_t recorded(const std::string &file, const std::string &kind) {
    size_t rows = 0;
    CHECK(kvloft::records::read(file, kind, 0, [&](const kvloft_record &) { rows++; }) == 0);
    return rows;
}

void tiers(const std::string &memory, const std::string &disk) {
    const Labels fast = {{"tier", memory + "/a \"b\"\\\n} 1\né"}}, slow = {{"tier", disk + "/slow"}};
    const auto store = kvloft::Store::connect(
        "file://" + memory + "/a%20%22b%22%5C%0A%7D%201%0A%C3%A9?size=1MiB;" + disk + "/slow?size=8MiB");
    std::vector<char> bytes(400 * KIB), huge(9 * MIB);
    for (const char *name : {"a", "b", "c", "c"}) {
        kvloft::Item items[] = {kvloft::Item(name, bytes.data(), bytes.size())};
        store.submit_put(items).wait();
        store.flush();
    }
    CHECK(count("store_puts_total", {{"outcome", "done"}}) == 4 &&
          count("tier_written_objects_total", fast) == 3);
    CHECK(count("tier_moved_objects_total", slow) == 3 &&
          count("tier_written_bytes_total", slow) == 1200 * KIB);
    CHECK(count("tier_evicted_objects_total", fast) == 1 && count("tier_evicted_bytes_total") == 400 * KIB);
    CHECK(count("queue_finished_total", {{"result", "ok"}}) == 4 && count("queue_operation_seconds") == 4);
    CHECK(count("queue_operations") + count("queue_bytes") + count("tier_queued_writes") == 0);

    kvloft::Item gets[] = {kvloft::Item("a", bytes.data(), bytes.size()), kvloft::Item("z", bytes.data(), 1)};
    store.get(gets);
    CHECK(count("store_gets_total", {{"outcome", "missing"}}) == 1 && count("store_gets_total") == 2);
    // A promotion that takes too long is given up.
    uint64_t reads = 1;
    for (; count("tier_moved_objects_total", fast) == 0; store.get(gets)) CHECK(++reads < 100);
    CHECK(count("tier_read_bytes_total", slow) == reads * 400 * KIB);
    CHECK(count("tier_moved_objects_total", fast) == 1);
    kvloft::Item too_large[] = {kvloft::Item("huge", huge.data(), huge.size())};
    store.put(too_large);
    CHECK(count("tier_refused_objects_total", {{"cause", "no_room"}}) == 2);
    CHECK(store.purge_prefix("") == 3 && count("tier_purged_objects_total", slow) == 3);
}

void cache() {
    const auto pages = kvloft::ResidentOptions(8, 1).max_bytes(4);
    const kvloft::ResidentCache cache(identity(), options().lease_ttl(20ms).max_leased_bytes(2), pages);
    CHECK(publish(cache, "abc", {0, 1, 2}).n_stored == 3 && publish(cache, "xy", {3, 4}).n_displaced == 1);
    CHECK(publish(cache, "mn", {5}).n_refused == 1 && count("cache_refused_blocks_total") == 1);
    const auto lease = cache.acquire(cache.sequence(prompt("abcde")));
    CHECK(!cache.acquire(cache.sequence(prompt("q"))) && count("cache_requests_total") == 2);
    CHECK(count("cache_hits_total") == 1 &&
          count("cache_reused_tokens_total", {{"source", "resident"}}) == 8);
    CHECK(count("cache_misses_total", {{"reason", "missing"}}) == 2 &&
          count("cache_missed_tokens_total") == 16);
    CHECK(count("cache_published_blocks_total") == 5 && count("cache_evicted_blocks_total") == 1);
    await([] { return count("cache_expired_leases_total") == 1; });

    const auto held = cache.acquire(cache.sequence(prompt("ab")));
    held.renew(60s);
    THROWS(cache.acquire(cache.sequence(prompt("xy"))), BUSY, "budget");
    CHECK(count("cache_refused_leases_total") == 1);
    CHECK(cache.purge_salt("") == 4 && count("cache_purged_blocks_total") == 4);
}

void routing() {
    const auto index = kvloft::Index::open(kvloft::IndexOptions(block_tokens));
    const Numbers known = prompt("ab"), other = prompt("z");
    const std::vector<uint64_t> ids = {1, 2};
    index.insert({7, 0}, std::nullopt, ids, Numbers(known.begin(), known.end() - 1));
    std::vector<std::thread> threads;
    for (int thread = 0; thread < 4; thread++)
        threads.emplace_back([&] {
            for (int query = 0; query < 1024; query++) index.query(kvloft::Prompt(query % 2 ? known : other));
        });
    for (auto &thread : threads) thread.join();
    CHECK(count("index_queries_total") == 4096 && count("index_hits_total") == 2048);
    CHECK(count("index_query_seconds") == 16 && count("index_writes_total") == 1);
}

void write_for_the_parser(const std::string &path) {
    std::ofstream(path + ".prom") << kvloft::prometheus_text();
    std::ofstream values(path + ".values");
    for (const auto &metric : kvloft::metrics()) {
        values << metric.name << '\0' << metric.value;
        for (const auto &[name, text] : metric.labels) values << '\0' << name << '\0' << text;
        values << '\1';
    }
}

}  // namespace

int main(int argc, char **argv) {
    const std::string file = argv[2] + std::string("/records");
    CHECK(kvloft::metrics().empty() && kvloft::prometheus_text().empty());
    kvloft::records::start(file, kvloft::records::Options().full().label("a test"));
    {
        const kvloft::records::Timed span("the whole test");
        tiers(argv[1], argv[2]);
        kvloft::records::mark("between", "the store and the cache");
        cache();
        routing();
    }
    kvloft::records::flush();
    const std::pair<const char *, size_t> expected[] = {
        {"tier", 2},    {"cache", 1},   {"index", 1},   {"mark", 1},   {"span", 1},
        {"put", 7},     {"remove", 2},  {"move", 4},    {"expiry", 1}, {"purge", 3},
        {"request", 3}, {"publish", 3}, {"refusal", 4}, {"evict", 2}};
    for (const auto &[kind, rows] : expected)
        check_at(recorded(file, kind) == rows, kind, __FILE__, __LINE__);
    kvloft::records::stop();
    CHECK(count("records_written_total") == recorded(file, "") && count("records_dropped_total") == 0);

    std::string labels;
    kvloft::records::sessions(file, [&](const kvloft_session &session) { labels += session.label; });
    CHECK(labels == "a test");
    int calls = 0;
    const auto refuse = [&](const kvloft_record &) { calls++, throw kvloft::Error(KVLOFT_ERROR_IO, "mine"); };
    THROWS(kvloft::records::read(file, "", 0, refuse), IO, "mine");
    CHECK(calls == 1 && kvloft::records::prune(file, 0) == 1 && recorded(file, "") == 0);
    if (argc > 3) write_for_the_parser(argv[3]);
}
