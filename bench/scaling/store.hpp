// Jobs on a store, its pools and the records.
#ifndef KVLOFT_SCALING_STORE_HPP
#define KVLOFT_SCALING_STORE_HPP

#include "trial.hpp"

namespace scaling {

struct Objects {
    explicit Objects(size_t count, const std::string &prefix = "") : bytes(count) {
        for (size_t at = 0; at < count; at++) names.push_back(prefix + std::to_string(at));
        for (size_t at = 0; at < count; at++) items.emplace_back(names[at].c_str(), &bytes[at], 1);
    }

    std::vector<char> bytes;
    std::vector<std::string> names;
    std::vector<Item> items;
};

struct Filled : Objects {
    explicit Filled(const Trial &trial, size_t spare = 0)
        : Objects(trial.n), store(trial.store(trial.n + spare)) {
        store.put(items);
    }

    std::vector<Borrow> borrow_all() {
        std::vector<Borrow> borrows;
        for (auto &item : items) borrows.push_back(store.borrow(item));
        require(bool(borrows.back()), "a borrow missed");
        return borrows;
    }

    Store store;
};

inline void put_batch(const Trial &trial) {
    Filled old(trial);
    Objects chain(trial.n, "chain");
    for (size_t at = 1; at < trial.n; at++) chain.items[at].parent = chain.items[at - 1].name;
    trial.measure([&] { old.store.put(chain.items); });
    require(chain.items.back().done(), "a put failed");
}

inline void get_batch(const Trial &trial) {
    Filled all(trial);
    trial.measure([&] { all.store.exists(all.items), all.store.get(all.items); });
    require(all.items.back().done(), "a get missed");
}

inline void segments(const Trial &trial) {
    const auto store = trial.store(trial.n / 50 + 2);
    std::vector<char> bytes(128 * trial.n);
    std::vector<kvloft_segment> pieces;
    for (size_t at = 0; at < trial.n; at++) pieces.push_back({&bytes[128 * at], 64, 0, 0});
    Item item("pieces");
    item.segments = pieces.data(), item.n_segments = trial.n;
    trial.measure([&] { store.put({&item, 1}), store.get({&item, 1}); });
    require(item.done(), "a get missed");
}

inline void group(const Trial &trial) {
    const auto store = trial.store(trial.n);
    Objects members(trial.n), next(1, "next");
    for (auto &item : members.items) item.group = "group";
    trial.measure([&] { store.put(members.items), store.put(next.items); });
    require(store.stats().objects == 1, "the group was not evicted whole");
}

inline void writes_behind(const Trial &trial) {
    const auto store = Store::connect(trial.url(trial.n, "fast") + ";" + trial.url(trial.n, "slow"));
    Objects objects(trial.n);
    trial.measure([&] { store.put(objects.items, patience), store.flush(patience); });
    require(store.stats(1).objects == trial.n, "writes were dropped");
}

inline void operations(const Trial &trial) {
    const auto store = Store::connect(trial.url(trial.n), StoreOptions().max_ops(trial.n).timeout(patience));
    Objects objects(trial.n);
    std::vector<Operation> submitted;
    trial.measure([&] {
        for (auto &item : objects.items) submitted.push_back(store.submit_put({&item, 1}));
        store.flush();
    });
    require(store.stats().objects == trial.n, "a put failed");
}

inline void borrows(const Trial &trial) {
    Filled all(trial);
    trial.measure([&] { all.borrow_all(); });
}

// Half of the store is pinned, as leases may do by default, or all of it.
template <bool has_room>
void puts_beside_borrows(const Trial &trial) {
    Filled all(trial, has_room ? trial.n : 0);
    const auto held = all.borrow_all();
    Objects more(3 * trial.n, "more");
    trial.measure([&] { all.store.put(more.items); });
    require(more.items.back().done() == has_room, "a put went the wrong way");
}

inline void stats_and_purge(const Trial &trial) {
    Filled all(trial);
    trial.measure(
        [&] { require(all.store.stats().objects == all.store.purge_prefix(""), "a purge fell short"); });
}

inline void run_tool(const Trial &trial, const std::string &command) {
    Filled all(trial);
    const std::string line = "\"$TOOL\" " + command + " \"$URL\" --json >/dev/null";
    setenv("TOOL", trial.tool.c_str(), 1), setenv("URL", trial.url(trial.n).c_str(), 1);
    trial.measure([&] { require(std::system(line.c_str()) == 0, line); });
}

inline void planes(const Trial &trial) {
    const auto store = trial.store(1);
    const kvloft_tensor start{register_remote(store, KVLOFT_MEMORY_HOST, 0, 4096, 1ull << 40), 0};
    trial.measure(
        [&] { Pool(store, KVLOFT_ORDER_CONTIGUOUS, {&start, 1}, {1000, uint32_t(trial.n), 1, 4096}); });
}

inline void marks(const Trial &trial) {
    const std::string path = trial.directory + "/records";
    size_t count = 0;
    records::start(path);
    // Marks alone leave no session.
    trial.store(1).put(Objects(1).items);
    trial.measure([&] {
        for (size_t at = 0; at < trial.n; at++) records::mark("mark");
        records::stop(patience);
        records::read(path, "mark", 0, [&](const kvloft_record &) { count++; });
        records::prune(path, 0);
    });
    require(count == trial.n, std::to_string(trial.n - count) + " marks were dropped");
}

}  // namespace scaling

#endif
