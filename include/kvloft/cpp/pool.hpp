// Paged engines: pools, views, NIXL descriptors, and saves and loads by page number.
#ifndef KVLOFT_POOL_HPP
#define KVLOFT_POOL_HPP

#include <initializer_list>
#include <vector>

#include "cache.hpp"

namespace kvloft {

using Pages = Span<const uint32_t>;

namespace detail {

inline uint64_t register_region(const Store &store, uint32_t memory_type, void *data, uint64_t size,
                                uint32_t device_id, uint64_t file_offset, uint32_t flags = 0) {
    auto region = sized<kvloft_region>();
    region.memory_type = memory_type;
    region.data = data;
    region.size = size;
    region.device_id = device_id;
    region.flags = flags;
    region.file_offset = file_offset;
    uint64_t id;
    check(kvloft_store_register(store.handle(), &region, &id));
    return id;
}

}  // namespace detail

// These give a region's id, as Store::register_region does for plain host memory.
inline uint64_t register_pinned(const Store &store, void *data, uint64_t size) {
    return detail::register_region(store, KVLOFT_MEMORY_PINNED, data, size, 0, 0);
}
inline uint64_t register_cuda(const Store &store, uint32_t device, void *data, uint64_t size) {
    return detail::register_region(store, KVLOFT_MEMORY_CUDA, data, size, device, 0);
}
inline uint64_t register_file(const Store &store, int descriptor, uint64_t offset, uint64_t size) {
    return detail::register_region(store, KVLOFT_MEMORY_FILE, nullptr, size, descriptor, offset);
}
// A peer's host, pinned or CUDA memory, for a pool that only describes it to NIXL.
inline uint64_t register_remote(const Store &store, uint32_t memory_type, uint32_t device, uintptr_t address,
                                uint64_t size) {
    return detail::register_region(store, memory_type, reinterpret_cast<void *>(address), size, device, 0,
                                   KVLOFT_REGION_REMOTE);
}

struct Plane : kvloft_plane {
    // The axes come outermost first.
    Plane(uint32_t plane_layer, kvloft_tensor start, uint64_t step_per_page, uint64_t bytes_per_run,
          std::initializer_list<kvloft_axis> plane_axes = {},
          uint32_t plane_element = KVLOFT_ELEMENT_BYTES) noexcept
        : kvloft_plane{} {
        layer = plane_layer;
        region = start.region;
        offset = start.offset;
        page_stride = step_per_page;
        run_bytes = bytes_per_run;
        element = plane_element;
        n_axes = plane_axes.size();
        std::copy_n(plane_axes.begin(), std::min<size_t>(n_axes, KVLOFT_MAX_AXES), axes);
    }
};

// A pool whose layers are all alike. kvloft_shape has the meaning of each field.
struct Shape {
    uint32_t n_pages = 0;
    uint32_t n_layers = 0;
    uint32_t n_parts = 2;
    uint64_t part_bytes = 0;
    uint32_t element = KVLOFT_ELEMENT_BYTES;
    uint64_t alignment = 0;
};

using Descriptors = std::vector<kvloft_nixl_descriptor>;

// Holds its pages until it is destroyed. Only a writable one gives pointers to write through.
template <bool IsWritable>
class BasicView {
public:
    using Byte = std::conditional_t<IsWritable, uint8_t, const uint8_t>;

    explicit BasicView(kvloft_view *view) noexcept : view_(view) {}

    std::vector<kvloft_span> spans() const {
        return detail::listed<kvloft_span>(kvloft_view_spans, handle());
    }
    // Throws unless the view is one span of host or pinned memory.
    Span<Byte> bytes() const {
        kvloft_span span;
        size_t count;
        check(kvloft_view_spans(handle(), &span, 1, &count));
        if (count != 1) throw Error(KVLOFT_ERROR_INVALID, "the view is not contiguous; use its spans");
        if (span.memory_type != KVLOFT_MEMORY_HOST && span.memory_type != KVLOFT_MEMORY_PINNED)
            throw Error(KVLOFT_ERROR_INVALID, "the view lies on a device or in a file; use its spans");
        return {static_cast<Byte *>(span.data), span.size};
    }
    // `nixl_type` is a KVLOFT_NIXL_*.
    Descriptors nixl_descriptors(uint32_t nixl_type) const {
        return detail::listed<kvloft_nixl_descriptor>(kvloft_nixl_descriptors, handle(), nixl_type);
    }
    kvloft_view *handle() const noexcept { return view_.get(); }

private:
    detail::Owned<kvloft_view, kvloft_view_release> view_;
};

using View = BasicView<false>;
using WritableView = BasicView<true>;

// The sources and the destinations, cut alike.
template <bool IsWritable>
std::pair<Descriptors, Descriptors> nixl_pairs(const BasicView<IsWritable> &from, uint32_t from_type,
                                               WritableView &to, uint32_t to_type) {
    size_t count;
    check(kvloft_nixl_pairs(from.handle(), from_type, to.handle(), to_type, nullptr, nullptr, 0, &count));
    Descriptors sources(count), targets(count);
    check(kvloft_nixl_pairs(from.handle(), from_type, to.handle(), to_type, sources.data(), targets.data(),
                            count, &count));
    return {std::move(sources), std::move(targets)};
}

// A save or a load in flight. Destroying it cancels the work and waits until its pages are free.
class Transfer {
public:
    // It cannot be assigned to, because the old work must retire before its result is freed.
    Transfer(Transfer &&) = default;

    const Operation &operation() const noexcept { return operation_; }
    // Waits until the work has retired. A failure is a shorter prefix here; operation().wait() throws its
    // cause.
    kvloft_transfer_result finish() const {
        while (!operation_.wait_for(std::chrono::hours(1)).retired) {
        }
        return *result_;
    }

    // For a load by layers. These signals are provisional: sample no token before finish().
    bool wait_layer(uint32_t layer, uint32_t wait_ms = 0) const {
        uint32_t ready;
        check(kvloft_layers_wait(layers_.get(), layer, wait_ms, &ready));
        return ready;
    }
    // False, with the CUDA stream untouched, if the layer's copies are not yet enqueued.
    [[nodiscard]] bool wait_layer_on(void *stream, uint32_t layer, uint32_t wait_ms = 0) const {
        uint32_t ready;
        check(kvloft_layers_wait_stream(layers_.get(), layer, stream, wait_ms, &ready));
        return ready;
    }

private:
    friend class Pool;
    Transfer() = default;

    std::unique_ptr<kvloft_transfer_result> result_ =
        std::make_unique<kvloft_transfer_result>(detail::sized<kvloft_transfer_result>());
    detail::Owned<kvloft_layers, kvloft_layers_free> layers_;
    Operation operation_{nullptr};
};

struct SaveOptions : PublishOptions {
    size_t first_block = 0;
    // A CUDA event after the engine's last write to the pages.
    void *after_event = nullptr;
};

struct LoadOptions {
    size_t first_part = 0;
    bool by_layers = false;
    // A CUDA event after the engine's last use of the pages.
    void *after_event = nullptr;
    Timeout timeout;
};

class Pool {
public:
    Pool(const Store &store, Span<const Plane> planes, uint32_t n_pages) {
        kvloft_pool *pool;
        check(kvloft_pool_new(store.handle(), planes.data(), planes.size(), sizeof(Plane), n_pages, &pool));
        pool_.reset(pool);
    }
    // `order` is a KVLOFT_ORDER_*.
    Pool(const Store &store, uint32_t order, Span<const kvloft_tensor> tensors, const Shape &shape) {
        auto raw = detail::sized<kvloft_shape>();
        raw.order = order;
        raw.tensors = tensors.data();
        raw.n_tensors = tensors.size();
        raw.n_pages = shape.n_pages;
        raw.n_layers = shape.n_layers;
        raw.n_parts = shape.n_parts;
        raw.element = shape.element;
        raw.part_bytes = shape.part_bytes;
        raw.alignment = shape.alignment;
        kvloft_pool *pool;
        check(kvloft_pool_from_shape(store.handle(), &raw, &pool));
        pool_.reset(pool);
    }

    View view(Pages pages, uint32_t layer = KVLOFT_ALL_LAYERS) const {
        return View(hold(pages, layer, KVLOFT_VIEW_READ_ONLY));
    }
    WritableView writable_view(Pages pages, uint32_t layer = KVLOFT_ALL_LAYERS) const {
        return WritableView(hold(pages, layer, KVLOFT_VIEW_WRITABLE));
    }
    Descriptors nixl_regions(uint32_t nixl_type) const {
        return detail::listed<kvloft_nixl_descriptor>(kvloft_nixl_regions, handle(), nixl_type);
    }

    [[nodiscard]] Transfer save(const Cache &cache, const Sequence &sequence, Pages pages,
                                const SaveOptions &options = {}) const {
        auto request = request_for<kvloft_save_request>(pages, options);
        request.sequence = sequence.handle();
        request.first_block = options.first_block;
        request.space = options.address.space;
        request.shard = options.address.shard;
        request.priority = options.priority;
        Transfer transfer;
        kvloft_op *op;
        check(kvloft_cache_save(cache.handle(), &request, transfer.result_.get(), &op));
        transfer.operation_ = Operation(op);
        return transfer;
    }
    [[nodiscard]] Transfer load(const Cache &cache, const Lease &lease, Pages pages,
                                const LoadOptions &options = {}) const {
        auto request = request_for<kvloft_load_request>(pages, options);
        request.lease = lease.match().lease;
        request.first_part = options.first_part;
        Transfer transfer;
        kvloft_layers *layers = nullptr;
        kvloft_op *op;
        check(kvloft_cache_load(cache.handle(), &request, transfer.result_.get(),
                                options.by_layers ? &layers : nullptr, &op));
        transfer.layers_.reset(layers);
        transfer.operation_ = Operation(op);
        return transfer;
    }
    [[nodiscard]] Operation copy_to(Pages pages, const Pool &to, Pages to_pages, void *after_event = nullptr,
                                    Timeout timeout = {}) const {
        if (pages.size() != to_pages.size())
            throw Error(KVLOFT_ERROR_INVALID, "the page lists differ in length");
        auto request = detail::sized<kvloft_copy_request>();
        request.timeout_ms = timeout.ms();
        request.from = handle();
        request.from_pages = pages.data();
        request.to = to.handle();
        request.to_pages = to_pages.data();
        request.n_pages = pages.size();
        request.after_event = after_event;
        kvloft_op *op;
        check(kvloft_pool_copy(&request, &op));
        return Operation(op);
    }

    kvloft_pool *handle() const noexcept { return pool_.get(); }

private:
    kvloft_view *hold(Pages pages, uint32_t layer, uint32_t access) const {
        kvloft_view *view;
        check(kvloft_pool_view(handle(), pages.data(), pages.size(), layer, access, &view));
        return view;
    }
    template <class Request, class Options>
    Request request_for(Pages pages, const Options &options) const {
        auto request = detail::sized<Request>();
        request.timeout_ms = options.timeout.ms();
        request.pool = handle();
        request.pages = pages.data();
        request.n_pages = pages.size();
        request.after_event = options.after_event;
        return request;
    }

    detail::Owned<kvloft_pool, kvloft_pool_free> pool_;
};

}  // namespace kvloft

#endif  // KVLOFT_POOL_HPP
