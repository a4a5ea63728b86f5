// The store against a file for each object, and digests against SHA-256.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <future>

#include "api.hpp"

namespace api {
namespace {

using kvloft::Item;

void time_objects(Bench &bench, const std::string &where, const std::string &directory, size_t count,
                  size_t size) {
    const std::string input = " " + std::to_string(count) + " x " + size_name(size) + " " + where,
                      files = directory + "/files/";
    const std::string url = directory + "/store?size=96MiB&objects=8000";
    fs::remove_all(directory + "/store");
    empty_directory(files);
    const auto store = kvloft::Store::connect(url);
    const kvloft_store *raw = store.handle();
    const Buffer memory(count * size);
    const auto names = fresh_names(count);
    auto items = items_for(names, memory.data(), size);

    const auto each = [&](auto work) {
        return [&, work] {
            uint64_t done = 0;
            for (Item &item : items) done += work(item);
            return done;
        };
    };
    const auto n_done = each([](Item &item) { return item.done(); });
    const auto batch = [&](auto call, kvloft_op **op = nullptr) {
        check(call(raw, items.data(), count, sizeof(Item), 0, op));
    };
    const auto write_files =
        each([&](Item &item) { return write_file(files + item.name, item.data, size) > 0; });
    const auto read_files =
        each([&](Item &item) { return read_file(files + item.name, item.data, size) > 0; });
    const auto empty = [&] { store.purge_prefix(""); };
    const auto fill = [&] { store.put(items); };
    const Side plain_put{"files", write_files, [&] { empty_directory(files); }};

    bench.compare("store put" + input, {{"C", [&] { return batch(kvloft_store_batch_put), n_done(); }, empty},
                                        {"C++", [&] { return store.put(items), n_done(); }, empty},
                                        plain_put});
    const auto reserve_c = [&](Item &item) {
        kvloft_reservation *room;
        void *data;
        size_t room_size;
        check(kvloft_store_reserve(raw, &item, sizeof item, 0, &room));
        check(kvloft_reservation_bytes(room, &data, &room_size));
        std::memcpy(data, item.data, room_size);
        return kvloft_reservation_commit(room, 0, nullptr) == KVLOFT_OK;
    };
    const auto reserve = [&](Item &item) {
        auto room = store.reserve(item);
        std::memcpy(room.data(), item.data, room.size());
        return room.commit();
    };
    bench.compare("store reserve" + input,
                  {{"C", each(reserve_c), empty}, {"C++", each(reserve), empty}, plain_put});

    fill(), write_files();
    bench.compare("store get" + input, {{"C", [&] { return batch(kvloft_store_batch_get), n_done(); }},
                                        {"C++", [&] { return store.get(items), n_done(); }},
                                        {"files", read_files}});
    const auto submit_c = [&] {
        kvloft_op *op;
        auto state = sized<kvloft_op_state>();
        batch(kvloft_store_batch_get, &op);
        check(kvloft_op_wait(op, UINT32_MAX, &state));
        check(kvloft_op_free(op));
        return n_done();
    };
    bench.compare("store submit" + input,
                  {{"C", submit_c},
                   {"C++", [&] { return store.submit_get(items).wait(), n_done(); }},
                   {"files", [&] { return std::async(std::launch::async, read_files).get(); }}});
    const auto borrow_c = [&](Item &item) {
        kvloft_borrow *borrow;
        check(kvloft_store_borrow(raw, &item, sizeof item, 0, &borrow));
        return borrow && kvloft_borrow_release(borrow) == KVLOFT_OK;
    };
    bench.compare("store borrow" + input,
                  {{"C", each(borrow_c)},
                   {"C++", each([&](Item &item) { return bool(store.borrow(item)); })},
                   {"files", read_files}});
    const auto is_file = [&](Item &item) { return access((files + item.name).c_str(), F_OK) == 0; };
    bench.compare("store exists" + input, {{"C", [&] { return batch(kvloft_store_batch_exists), n_done(); }},
                                           {"C++", [&] { return store.exists(items), n_done(); }},
                                           {"files", each(is_file)}});

    const auto stats_c = [&] {
        auto stats = sized<kvloft_stats>();
        return check(kvloft_store_stats(raw, 0, 0, &stats)), stats.object_bytes;
    };
    const auto add_sizes = [&] {
        uint64_t bytes = 0;
        for (const auto &entry : fs::directory_iterator(files)) bytes += entry.file_size();
        return bytes;
    };
    bench.compare(
        "store stats" + input,
        {{"C", stats_c}, {"C++", [&] { return store.stats().object_bytes; }}, {"files", add_sizes}});

    const auto first_get_c = [&] {
        kvloft_store *second;
        check(kvloft_store_connect(url.c_str(), nullptr, &second));
        check(kvloft_store_batch_get(second, items.data(), count, sizeof(Item), 0, nullptr));
        return check(kvloft_store_close(second, 0)), n_done();
    };
    bench.compare("store connect+get" + input,
                  {{"C", first_get_c},
                   {"C++", [&] { return kvloft::Store::connect(url).get(items), n_done(); }},
                   {"files", read_files}});

    const auto purge_c = [&] {
        auto request = sized<kvloft_purge_request>();
        request.prefix = "kv1";
        uint64_t purged;
        return check(kvloft_store_purge(raw, &request, &purged)), purged;
    };
    // A purge survives power loss.
    const auto remove_files = [&] {
        uint64_t removed = 0;
        for (const auto &entry : fs::directory_iterator(files)) removed += fs::remove(entry);
        const int handle = open(files.c_str(), O_RDONLY);
        require(fsync(handle) == 0 && close(handle) == 0, "cannot sync a directory");
        return removed;
    };
    bench.compare("store purge" + input, {{"C", purge_c, fill},
                                          {"C++", [&] { return store.purge_prefix("kv1"); }, fill},
                                          {"files", remove_files, write_files}});
}

void time_digests(Bench &bench, size_t size) {
    const std::string input = " " + size_name(size), path = bench.disk + "/weights" + std::to_string(size);
    const Buffer bytes(size), piece(256 * KiB);
    write_file(path, bytes.data(), size);
    const auto store = kvloft::Store::connect(bench.memory + "/digests?size=1MiB");
    kvloft_digest digest;

    bench.compare("digest bytes" + input,
                  {{"C", [&] { return check(kvloft_digest_bytes(bytes.data(), size, &digest)), size; }},
                   {"C++", [&] { return kvloft::digest(bytes.data(), size), size; }},
                   {"sha256", [&] { return sha256({bytes.data(), size}), size; }}});

    const auto read_and_hash = [&] {
        const int file = open(path.c_str(), O_RDONLY);
        require(file >= 0, "cannot open a file");
        sha256([&] { return std::string_view(piece.data(), read(file, piece.data(), piece.size())); });
        return close(file), size;
    };
    const auto in_c = [&] {
        return check(kvloft_digest_file(store.handle(), path.c_str(), 0, &digest)), size;
    };
    const auto in_cpp = [&] { return store.digest_file(path), size; };
    const auto forget = [&] { store.purge_prefix(""); };
    bench.compare("digest file" + input,
                  {{"C", in_c, forget}, {"C++", in_cpp, forget}, {"sha256", read_and_hash}});
    bench.compare("digest file again" + input, {{"C", in_c}, {"C++", in_cpp}, {"sha256", read_and_hash}});
}

}  // namespace

void store_group(Bench &bench) {
    for (const auto &[where, directory] : {std::pair{"tmpfs", bench.memory}, {"disk", bench.disk}}) {
        time_objects(bench, where, directory, 700, 1'337);
        time_objects(bench, where, directory, 9, 5'300'001);
    }
}

void digest_group(Bench &bench) {
    for (const size_t size : {7'777, 90'000'001}) time_digests(bench, size);
}

}  // namespace api
