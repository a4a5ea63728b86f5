// The sides that the benchmark compares. Each moves a batch to or from the caller's memory.
#ifndef KVLOFT_BENCH_SIDES_HPP
#define KVLOFT_BENCH_SIDES_HPP

#include <arpa/inet.h>
#include <dlfcn.h>
#include <netinet/tcp.h>
#include <store_c.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../common/objects.hpp"

namespace bench {

using Batch = kvloft::Span<kvloft::Item>;

struct Side {
    virtual ~Side() = default;
    virtual void put(Batch batch) = 0;
    virtual void get(Batch batch) = 0;
    virtual void clear() = 0;
};

class Kvloft : public Side {
public:
    // With `submits`, a large batch is submitted and awaited, so that Mooncake works in place.
    Kvloft(const std::string &url, const Buffer &source, const Buffer &target, bool submits)
        : store_(kvloft::Store::connect(url, kvloft::StoreOptions().timeout(std::chrono::minutes(1)))),
          submits_(submits) {
        for (const Buffer *buffer : {&source, &target})
            store_.register_region(buffer->data(), buffer->size());
    }
    void put(Batch batch) override {
        is_submitted(batch) ? store_.submit_put(batch).wait() : store_.put(batch);
        require_done(batch);
    }
    void get(Batch batch) override {
        is_submitted(batch) ? store_.submit_get(batch).wait() : store_.get(batch);
        require_done(batch);
    }
    void clear() override { store_.purge_prefix(""); }

private:
    bool is_submitted(Batch batch) const { return submits_ && batch[0].size >= 256 * KiB; }
    static void require_done(Batch batch) {
        for (const auto &item : batch) require(item.done(), "kvloft did not move an item");
    }

    kvloft::Store store_;
    bool submits_;
};

#define MOONCAKE(name) \
    reinterpret_cast<decltype(&mooncake_store_##name)>(dlsym(library_, "mooncake_store_" #name))

class BareMooncake : public Side {
public:
    BareMooncake(const Buffer &source, const Buffer &target) {
        require(MOONCAKE(setup)(client_, "127.0.0.1", "P2PHANDSHAKE", 0, 16 * MiB, "tcp", "",
                                "127.0.0.1:50051") == 0,
                "no master");
        for (const Buffer *buffer : {&source, &target})
            MOONCAKE(register_buffer)(client_, buffer->data(), buffer->size());
    }
    ~BareMooncake() override { MOONCAKE(destroy)(client_); }
    void put(Batch batch) override {
        std::vector<int> codes(describe(batch), -1);
        put_(client_, keys_.data(), buffers_.data(), sizes_.data(), batch.size(), nullptr, codes.data());
        for (int code : codes) require(code == 0, "Mooncake did not store an item");
    }
    void get(Batch batch) override {
        std::vector<int64_t> codes(describe(batch), -1);
        get_(client_, keys_.data(), buffers_.data(), sizes_.data(), batch.size(), codes.data());
        for (int64_t code : codes) require(code == int64_t(batch[0].size), "Mooncake did not read an item");
    }
    void clear() override { MOONCAKE(remove_all)(client_, 1); }

private:
    size_t describe(Batch batch) {
        keys_.clear(), buffers_.clear(), sizes_.clear();
        for (const auto &item : batch)
            keys_.push_back(item.name), buffers_.push_back(item.data), sizes_.push_back(item.size);
        return batch.size();
    }

    void *library_ = dlopen(std::getenv("MOONCAKE_LIBRARY"), RTLD_NOW);
    mooncake_store_t client_ = MOONCAKE(create)();
    decltype(&mooncake_store_batch_put_from) put_ = MOONCAKE(batch_put_from);
    decltype(&mooncake_store_batch_get_into) get_ = MOONCAKE(batch_get_into);
    std::vector<const char *> keys_;
    std::vector<void *> buffers_;
    std::vector<size_t> sizes_;
};

// The least that a client can do: it pipelines a whole batch, knows every reply's length, and copies nothing.
class BareValkey : public Side {
public:
    BareValkey() {
        const sockaddr_in address{AF_INET, htons(6379), {htonl(INADDR_LOOPBACK)}, {}};
        const int on = 1;
        setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        require(connect(socket_, reinterpret_cast<const sockaddr *>(&address), sizeof address) == 0,
                "no Valkey");
    }
    ~BareValkey() override { close(socket_); }
    void put(Batch batch) override {
        std::vector<std::string> heads;
        std::vector<iovec> pieces;
        for (const auto &item : batch)
            heads.push_back("*3\r\n$3\r\nSET\r\n" + bulk(item.name) + length(item.size));
        for (size_t at = 0; at < batch.size(); at++)
            pieces.insert(pieces.end(),
                          {piece(heads[at]), {batch[at].data, batch[at].size}, piece(line_end_)});
        move(writev, pieces);
        expect_ok(batch.size());
    }
    void get(Batch batch) override {
        std::string commands, head = length(batch[0].size);
        std::vector<iovec> pieces;
        for (const auto &item : batch) {
            commands += "*2\r\n$3\r\nGET\r\n" + bulk(item.name);
            pieces.insert(pieces.end(), {piece(head), {item.data, item.size}, piece(line_end_)});
        }
        move(writev, {piece(commands)});
        move(readv, pieces);
        require(head == length(batch[0].size), "Valkey did not read an item");
    }
    void clear() override {
        std::string command = "FLUSHALL SYNC\r\n";
        move(writev, {piece(command)});
        expect_ok(1);
    }

private:
    static std::string length(size_t size) { return "$" + std::to_string(size) + "\r\n"; }
    static std::string bulk(const std::string &text) { return length(text.size()) + text + "\r\n"; }
    static iovec piece(std::string &text) { return {text.data(), text.size()}; }

    void move(decltype(&readv) io, std::vector<iovec> pieces) {
        for (size_t at = 0; at < pieces.size();) {
            ssize_t moved = io(socket_, &pieces[at], pieces.size() - at);
            require(moved > 0, "the connection to Valkey failed");
            for (; at < pieces.size() && size_t(moved) >= pieces[at].iov_len; at++)
                moved -= pieces[at].iov_len;
            if (moved > 0)
                pieces[at] = {static_cast<char *>(pieces[at].iov_base) + moved, pieces[at].iov_len - moved};
        }
    }
    void expect_ok(size_t count) {
        std::string replies(5 * count, 0);
        move(readv, {piece(replies)});
        require(replies.find('-') == std::string::npos, "Valkey refused a command");
    }

    int socket_ = socket(AF_INET, SOCK_STREAM, 0);
    std::string line_end_ = "\r\n";
};

}  // namespace bench

#endif
