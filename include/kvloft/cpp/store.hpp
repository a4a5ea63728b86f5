// The store: named bytes outside the engine.
#ifndef KVLOFT_STORE_HPP
#define KVLOFT_STORE_HPP

#include <array>
#include <string_view>

#include "core.hpp"

namespace kvloft {

// One object of a batch. It points to its name and memory, and owns neither.
struct Item : kvloft_item {
    Item() noexcept : kvloft_item{} {}
    explicit Item(const char *item_name, const void *item_data = nullptr, uint64_t item_size = 0) noexcept
        : Item() {
        name = item_name;
        data = const_cast<void *>(item_data);
        size = item_size;
    }
    bool done() const noexcept { return outcome == KVLOFT_ITEM_DONE; }
};

// An object's verified bytes. False if there were none to lend.
class Borrow {
public:
    Borrow() = default;
    explicit Borrow(kvloft_borrow *borrow) noexcept : borrow_(borrow) {}

    explicit operator bool() const noexcept { return borrow_ != nullptr; }
    const uint8_t *data() const { return bytes().data(); }
    size_t size() const { return bytes().size(); }
    Span<const uint8_t> bytes() const {
        const void *data;
        size_t size;
        check(kvloft_borrow_bytes(borrow_.get(), &data, &size));
        return {static_cast<const uint8_t *>(data), size};
    }
    // Unlike the destructor, this throws if damage to the store may have changed the bytes meanwhile.
    void release() { check(kvloft_borrow_release(borrow_.release())); }

private:
    detail::Owned<kvloft_borrow, kvloft_borrow_release> borrow_;
};

// Room to write an object in. False if there is nothing to write. Destroying it gives the room back.
class Reservation {
public:
    Reservation() = default;
    explicit Reservation(kvloft_reservation *reservation) noexcept : reservation_(reservation) {}

    explicit operator bool() const noexcept { return reservation_ != nullptr; }
    uint8_t *data() { return bytes().data(); }
    size_t size() { return bytes().size(); }
    Span<uint8_t> bytes() {
        void *data;
        size_t size;
        check(kvloft_reservation_bytes(reservation_.get(), &data, &size));
        return {static_cast<uint8_t *>(data), size};
    }
    // False if a purge took the name meanwhile, or a server had no room.
    bool commit(Timeout timeout = {}) {
        uint32_t outcome;
        check(kvloft_reservation_commit(reservation_.release(), timeout.ms(), &outcome));
        return outcome == KVLOFT_ITEM_DONE;
    }

private:
    detail::Owned<kvloft_reservation, kvloft_reservation_abort> reservation_;
};

class StoreOptions {
public:
    StoreOptions &timeout(Timeout timeout) { return raw.timeout_ms = timeout.ms(), *this; }
    StoreOptions &connect_timeout(Timeout timeout) { return raw.connect_timeout_ms = timeout.ms(), *this; }
    StoreOptions &copy_threads(uint32_t threads) { return raw.copy_threads = threads, *this; }
    StoreOptions &max_ops(uint64_t ops) { return raw.max_ops = ops, *this; }
    StoreOptions &max_bytes(uint64_t bytes) { return raw.max_bytes = bytes, *this; }

    kvloft_store_options raw = detail::sized<kvloft_store_options>();
};

using IdentityDigest = std::array<uint8_t, 16>;

namespace detail {
inline void close_store(kvloft_store *store) noexcept { kvloft_store_close(store, 0); }
}  // namespace detail

class Store {
public:
    static Store connect(const std::string &url, const StoreOptions &options = {}) {
        kvloft_store *store;
        check(kvloft_store_connect(detail::c_text(url, "the URL"), &options.raw, &store));
        return Store(store);
    }
    explicit Store(kvloft_store *store) noexcept : store_(store) {}

    uint64_t register_region(void *data, uint64_t size) const {
        auto region = detail::sized<kvloft_region>();
        region.data = data;
        region.size = size;
        uint64_t id;
        check(kvloft_store_register(handle(), &region, &id));
        return id;
    }
    void unregister_region(uint64_t id) const { check(kvloft_store_unregister(handle(), id)); }

    void exists(Span<Item> items, Timeout timeout = {}) const {
        run(kvloft_store_batch_exists, items, timeout);
    }
    void get(Span<Item> items, Timeout timeout = {}) const { run(kvloft_store_batch_get, items, timeout); }
    void put(Span<Item> items, Timeout timeout = {}) const { run(kvloft_store_batch_put, items, timeout); }

    // The items and their memory must outlive the operation.
    [[nodiscard]] Operation submit_exists(Span<Item> items, Timeout timeout = {}) const {
        return submit(kvloft_store_batch_exists, items, timeout);
    }
    [[nodiscard]] Operation submit_get(Span<Item> items, Timeout timeout = {}) const {
        return submit(kvloft_store_batch_get, items, timeout);
    }
    [[nodiscard]] Operation submit_put(Span<Item> items, Timeout timeout = {}) const {
        return submit(kvloft_store_batch_put, items, timeout);
    }

    Reservation reserve(Item &item, Timeout timeout = {}) const {
        kvloft_reservation *reservation;
        check(kvloft_store_reserve(handle(), &item, sizeof item, timeout.ms(), &reservation));
        return Reservation(reservation);
    }
    Borrow borrow(Item &item, Timeout timeout = {}) const {
        kvloft_borrow *borrow;
        check(kvloft_store_borrow(handle(), &item, sizeof item, timeout.ms(), &borrow));
        return Borrow(borrow);
    }

    uint64_t purge_prefix(const std::string &prefix, Timeout timeout = {}) const {
        auto request = detail::sized<kvloft_purge_request>();
        request.prefix = detail::c_text(prefix, "the prefix");
        return purge(request, timeout);
    }
    uint64_t purge_salt(std::string_view salt, Timeout timeout = {}) const {
        auto request = detail::sized<kvloft_purge_request>();
        request.salt = salt.empty() ? "" : salt.data();
        request.salt_size = salt.size();
        return purge(request, timeout);
    }
    uint64_t purge_identity(const IdentityDigest &identity, Timeout timeout = {}) const {
        auto request = detail::sized<kvloft_purge_request>();
        request.identity = identity.data();
        return purge(request, timeout);
    }

    kvloft_stats stats(uint32_t tier = 0, Timeout timeout = {}) const {
        auto stats = detail::sized<kvloft_stats>();
        check(kvloft_store_stats(handle(), tier, timeout.ms(), &stats));
        return stats;
    }
    void flush(Timeout timeout = {}) const { check(kvloft_store_flush(handle(), timeout.ms())); }
    int event_fd() const {
        int descriptor;
        check(kvloft_store_event_fd(handle(), &descriptor));
        return descriptor;
    }

    // The store remembers these, so that a restart does not read the file again.
    Digest digest_file(const std::string &path, Timeout timeout = {}) const {
        Digest digest;
        check(kvloft_digest_file(handle(), detail::c_text(path, "the path"), timeout.ms(), &digest));
        return digest;
    }
    Digest digest_loaded_binary(const void *address, Timeout timeout = {}) const {
        Digest digest;
        check(kvloft_digest_loaded_binary(handle(), address, timeout.ms(), &digest));
        return digest;
    }

    // Unlike the destructor, this throws if operations still use their memory, or writes have not finished.
    void close(Timeout timeout = {}) { check(kvloft_store_close(store_.release(), timeout.ms())); }
    kvloft_store *handle() const noexcept { return store_.get(); }

private:
    using Batch = decltype(&kvloft_store_batch_get);

    void run(Batch batch, Span<Item> items, Timeout timeout, kvloft_op **out_op = nullptr) const {
        check(batch(handle(), items.data(), items.size(), sizeof(Item), timeout.ms(), out_op));
    }
    Operation submit(Batch batch, Span<Item> items, Timeout timeout) const {
        kvloft_op *op;
        run(batch, items, timeout, &op);
        return Operation(op);
    }
    uint64_t purge(kvloft_purge_request request, Timeout timeout) const {
        uint64_t count;
        request.timeout_ms = timeout.ms();
        check(kvloft_store_purge(handle(), &request, &count));
        return count;
    }

    detail::Owned<kvloft_store, detail::close_store> store_;
};

}  // namespace kvloft

#endif  // KVLOFT_STORE_HPP
