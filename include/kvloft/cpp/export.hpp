// Snapshot, restore, demote and promote: one space of a sequence, to and from the caller's bytes.
#ifndef KVLOFT_EXPORT_HPP
#define KVLOFT_EXPORT_HPP

#include "pool.hpp"

namespace kvloft {

using ExportInfo = kvloft_export_info;

// Reads and checks an export's envelope.
inline ExportInfo describe_export(Span<const uint8_t> bytes) {
    auto info = detail::sized<ExportInfo>();
    check(kvloft_export_describe(bytes.data(), bytes.size(), &info));
    return info;
}

// One space of a sequence, and where the engine keeps it. It borrows all that it is given. An operation
// borrows only the state's bytes, the export's and the event, until it has retired.
class SpaceState {
public:
    SpaceState(const Cache &cache, const Sequence &sequence, uint32_t space = 0) noexcept
        : cache_(cache.handle()) {
        request_.sequence = sequence.handle();
        request_.space = space;
    }

    SpaceState &pages(const Pool &pool, Pages pages) {
        request_.pool = pool.handle();
        return pages_.assign(pages.begin(), pages.end()), *this;
    }
    // Opaque bytes, in place of pages.
    SpaceState &bytes(void *data, size_t size) {
        bytes(static_cast<const void *>(data), size);
        return writable_ = data, *this;
    }
    // These can only be exported.
    SpaceState &bytes(const void *data, size_t size) {
        return request_.state = data, request_.state_size = size, writable_ = nullptr, *this;
    }
    // In tokens. The default is all that the space needs, or that the export has.
    SpaceState &range(size_t first, size_t end) {
        return request_.first_token = first, request_.end_token = end, *this;
    }
    SpaceState &shard(uint32_t shard) { return request_.shard = shard, *this; }
    // A CUDA event after the engine's last use of the pages.
    SpaceState &after(void *event) { return request_.after_event = event, *this; }
    SpaceState &timeout(Timeout timeout) { return request_.timeout_ms = timeout.ms(), *this; }

    // `encoding` is a KVLOFT_ENCODING_*.
    ExportInfo size(uint32_t encoding = KVLOFT_ENCODING_LOSSLESS) const {
        auto request = with_pages();
        auto info = detail::sized<ExportInfo>();
        request.encoding = encoding;
        check(kvloft_export_size(cache_, &request, &info));
        return info;
    }
    // `sizing` is from size(), and gives the encoding and the generation.
    [[nodiscard]] Operation snapshot(const ExportInfo &sizing, Span<uint8_t> buffer) const {
        return submit_export(KVLOFT_EXPORT_SNAPSHOT, sizing, buffer);
    }
    [[nodiscard]] Operation demote(const ExportInfo &sizing, Span<uint8_t> buffer) const {
        return submit_export(KVLOFT_EXPORT_DEMOTE, sizing, buffer);
    }
    [[nodiscard]] Operation restore(Span<const uint8_t> exported) const {
        return submit_import(KVLOFT_IMPORT_RESTORE, exported);
    }
    [[nodiscard]] Operation promote(Span<const uint8_t> exported) const {
        return submit_import(KVLOFT_IMPORT_PROMOTE, exported);
    }

private:
    kvloft_export_request with_pages() const {
        auto request = request_;
        request.pages = pages_.data();
        request.n_pages = pages_.size();
        return request;
    }
    Operation submit_export(uint32_t action, const ExportInfo &sizing, Span<uint8_t> buffer) const {
        auto request = with_pages();
        request.action = action;
        request.encoding = sizing.encoding;
        request.generation = sizing.generation;
        request.buffer = buffer.data();
        request.buffer_size = buffer.size();
        kvloft_op *op;
        check(kvloft_export(cache_, &request, &op));
        return Operation(op);
    }
    Operation submit_import(uint32_t action, Span<const uint8_t> exported) const {
        if (request_.state && !writable_)
            throw Error(KVLOFT_ERROR_INVALID, "the state's bytes are read-only");
        auto request = detail::sized<kvloft_import_request>();
        request.timeout_ms = request_.timeout_ms;
        request.sequence = request_.sequence;
        request.action = action;
        request.space = request_.space;
        request.shard = request_.shard;
        request.first_token = request_.first_token;
        request.end_token = request_.end_token;
        request.pool = request_.pool;
        request.pages = pages_.data();
        request.n_pages = pages_.size();
        request.state = writable_;
        request.state_size = request_.state_size;
        request.buffer = exported.data();
        request.buffer_size = exported.size();
        request.after_event = request_.after_event;
        kvloft_op *op;
        check(kvloft_import(cache_, &request, &op));
        return Operation(op);
    }

    const kvloft_cache *cache_;
    kvloft_export_request request_ = detail::sized<kvloft_export_request>();
    std::vector<uint32_t> pages_;
    void *writable_ = nullptr;
};

}  // namespace kvloft

#endif  // KVLOFT_EXPORT_HPP
