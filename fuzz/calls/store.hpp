// Calls on a store, through two handles. A name always has the same bytes.
#pragma once

#include <array>

#include <string>

#include "input.hpp"

namespace calls {

// Long enough for a busy machine. The fuzzer's own limit finds a hang.
constexpr uint32_t patience_ms = 60000;

inline kvloft_store *connect(const std::string &url) {
    const kvloft_store_options options = {sizeof options, patience_ms, 0, 1, 0, 0};
    kvloft_store *store;
    OK(kvloft_store_connect(url.c_str(), &options, &store));
    return store;
}

class StoreCalls {
public:
    StoreCalls(Input &input, std::string url) : in_(input), url_(std::move(url)) {}

    void step() {
        kvloft_store *&store = in_.one_of(stores_);
        if (!store) store = connect(url_);
        switch (in_.below(12)) {
            case 0:
                in_.works(kvloft_store_close(store, 0));
                store = nullptr;
                return;
            case 1:
                return purge(store);
            case 2:
                return inspect(store);
            case 3:
            case 4:
                return reserve(store, in_.one_of(rooms_));
            case 5:
            case 6:
                return borrow(store, in_.one_of(loans_));
            default:
                return batch(store, in_.one_of(batches_));
        }
    }

    void end() {
        for (auto *store : stores_) OK(kvloft_store_close(store, 0));
        for (auto &batch : batches_) settle(batch);
        for (auto &room : rooms_) OK(kvloft_reservation_abort(room.handle));
        for (auto &loan : loans_) give_back(loan);
    }

private:
    static constexpr const char *names[] = {"a0", "a1", "a2", "a3", "b0", "b1", "b2", "b3"};
    static constexpr size_t sizes[] = {1, 100, 4096, 4097, 9000, 40000, 70001, 130000};

    struct Batch {
        std::vector<kvloft_item> items;
        std::array<uint32_t, 3> ids;
        std::array<Bytes, 3> bytes;
        std::array<std::array<kvloft_segment, 2>, 3> segments;
        enum Kind { EXISTS, GET, PUT } kind;
        kvloft_op *op = nullptr;
    };
    template <class Handle>
    struct Held {
        Handle *handle = nullptr;
        uint32_t id = 0;
    };

    kvloft_item item(uint32_t id) {
        const uint32_t family = in_.below(32);
        kvloft_item item = item_of(in_.spoils() ? (in_.coin() ? "" : nullptr) : names[id], nullptr, 0);
        item.parent = family < 8 && family != id ? names[family] : nullptr;
        item.group = family > 27 ? names[family % 2] : nullptr;
        item.priority = in_.spoils() ? 128 : int32_t(family % 3) - 1;
        item.metadata[0] = id;
        item.metadata_size = in_.spoils() ? KVLOFT_MAX_METADATA_BYTES + 1 : 1;
        return item;
    }

    void check_found(const kvloft_item &item, uint32_t id) {
        CHECK(may_exist_[id] && item.object_size == sizes[id] && item.metadata_size == 1 &&
              item.metadata[0] == id);
    }

    void batch(kvloft_store *store, Batch &batch) {
        settle(batch);
        batch.kind = Batch::Kind(std::min(in_.below(4), 2u));
        for (size_t at = 0, count = 1 + in_.below(3); at < count; at++) {
            const uint32_t id = batch.ids[at] = in_.below(COUNT(names));
            const bool is_put = batch.kind == Batch::PUT;
            Bytes &bytes = batch.bytes[at] = is_put ? seeded(sizes[id], id) : Bytes(sizes[id] + in_.spoils());
            kvloft_item next = item(id);
            if (const size_t cut = in_.below(256); cut < 64 && cut < bytes.size()) {
                batch.segments[at] = {{{bytes.data(), cut, 0, 0},
                                       {&bytes[cut], bytes.size() - cut, in_.number<uint64_t>(0), 0}}};
                next.segments = in_.pointer(batch.segments[at].data()), next.n_segments = 2;
            } else if (batch.kind != Batch::EXISTS) {
                next.data = in_.pointer(bytes.data()), next.size = bytes.size();
            }
            if (!is_put) next.metadata[0] = 0xff;
            may_exist_[id] |= is_put;
            batch.items.push_back(next);
        }
        const auto call =
            std::array{kvloft_store_batch_exists, kvloft_store_batch_get, kvloft_store_batch_put}[batch.kind];
        const uint32_t way = in_.below(8);
        in_.works(call(in_.pointer(store), in_.pointer(batch.items.data()), batch.items.size(),
                       in_.size_of<kvloft_item>(), 0, way < 5 ? nullptr : &batch.op));
        if (!batch.op) settle(batch);
        else if (way == 7) OK(kvloft_op_cancel(batch.op));
    }

    void settle(Batch &batch) {
        if (batch.op) in_.works(finish(batch.op).status, {KVLOFT_ERROR_CANCELLED});
        for (size_t at = 0; at < batch.items.size(); at++) {
            const uint32_t id = batch.ids[at], outcome = batch.items[at].outcome;
            CHECK(outcome != KVLOFT_ITEM_DAMAGED);
            if (outcome != KVLOFT_ITEM_DONE || batch.kind == Batch::PUT) continue;
            check_found(batch.items[at], id);
            if (batch.kind == Batch::GET)
                in_.check_hit(batch.bytes[at].data(), batch.bytes[at].size(), sizes[id], id);
        }
        batch.items.clear(), batch.op = nullptr;
    }

    void reserve(kvloft_store *store, Held<kvloft_reservation> &room) {
        if (room.handle) {
            void *data;
            size_t size;
            OK(kvloft_reservation_bytes(room.handle, &data, &size));
            fill(data, size, room.id);
            // A purge since the reservation was made must keep it from coming to exist.
            if (size == sizes[room.id] && in_.below(4))
                OK(kvloft_reservation_commit(room.handle, 0, nullptr));
            else OK(kvloft_reservation_abort(room.handle));
            room.handle = nullptr;
            return;
        }
        kvloft_item wanted = item(room.id = in_.below(COUNT(names)));
        wanted.size = in_.number(sizes[room.id]);
        may_exist_[room.id] = true;
        in_.works(kvloft_store_reserve(in_.pointer(store), &wanted, in_.size_of<kvloft_item>(), 0,
                                       in_.pointer(&room.handle)));
    }

    void borrow(kvloft_store *store, Held<kvloft_borrow> &loan) {
        give_back(loan);
        kvloft_item wanted = item(loan.id = in_.below(COUNT(names)));
        in_.works(kvloft_store_borrow(in_.pointer(store), &wanted, in_.size_of<kvloft_item>(), 0,
                                      in_.pointer(&loan.handle)));
        if (loan.handle) check_found(wanted, loan.id);
    }

    void give_back(Held<kvloft_borrow> &loan) {
        const void *data;
        size_t size;
        if (!loan.handle) return;
        OK(kvloft_borrow_bytes(loan.handle, &data, &size));
        in_.check_hit(data, size, sizes[loan.id], loan.id);
        OK(kvloft_borrow_release(loan.handle));
        loan.handle = nullptr;
    }

    // Work in flight may come before it or after it, so that ends first.
    void purge(kvloft_store *store) {
        for (auto &batch : batches_) settle(batch);
        for (auto *each : stores_)
            if (each) OK(kvloft_store_flush(each, 0));
        const std::string prefix = std::string(in_.one_of(names)).substr(0, 1 + in_.coin());
        auto request = in_.blank<kvloft_purge_request>();
        request.prefix = in_.pointer(prefix.c_str());
        if (!in_.works(kvloft_store_purge(in_.pointer(store), in_.pointer(&request), nullptr))) return;
        for (size_t id = 0; id < COUNT(names); id++)
            may_exist_[id] &= std::string(names[id]).rfind(prefix, 0) != 0;
    }

    void inspect(kvloft_store *store) {
        auto stats = in_.blank<kvloft_stats>();
        in_.works(kvloft_store_flush(in_.pointer(store), 0));
        if (in_.works(kvloft_store_stats(in_.pointer(store), in_.number(0u), 0, in_.pointer(&stats))))
            CHECK(stats.free_bytes <= stats.capacity_bytes &&
                  stats.table_bytes + stats.capacity_bytes < stats.budget_bytes);
    }

    Input &in_;
    const std::string url_;
    kvloft_store *stores_[2] = {};
    Batch batches_[3];
    Held<kvloft_reservation> rooms_[2];
    Held<kvloft_borrow> loans_[3];
    bool may_exist_[COUNT(names)] = {};
};

}  // namespace calls
