// The engine's tensors: on the GPU when there is one, and otherwise on the host.
#ifndef PAGED_MEMORY_HPP
#define PAGED_MEMORY_HPP

#include <cstring>
#include <kvloft/kvloft.hpp>

class HostMemory {
public:
    virtual ~HostMemory() = default;
    virtual const char *name() const { return "host"; }

    // Allocates a tensor, and gives its address and its region.
    virtual std::pair<char *, uint64_t> tensor(const kvloft::Store &store, size_t size) {
        char *data = keep({new char[size], std::default_delete<char[]>()});
        return {data, store.register_region(data, size)};
    }
    // These two stand in for kernels that write and read the KV cache.
    virtual void write(char *to, const void *from, size_t size) { std::memcpy(to, from, size); }
    virtual void read(void *to, const char *from, size_t size) { std::memcpy(to, from, size); }

    // Waits for the writes so far, as an engine does before it samples.
    virtual void synchronize() {}
    // Puts later reads after a layer's arrival. False if that is not yet possible.
    virtual bool follow(const kvloft::Transfer &load, uint32_t layer) { return load.wait_layer(layer, 1); }

protected:
    char *keep(std::shared_ptr<char> tensor) { return tensors_.emplace_back(std::move(tensor)).get(); }

private:
    std::vector<std::shared_ptr<char>> tensors_;
};

#ifdef WITH_CUDA
#include "gpu.hpp"

class DeviceMemory : public HostMemory {
public:
    const char *name() const override { return "GPU"; }

    std::pair<char *, uint64_t> tensor(const kvloft::Store &store, size_t size) override {
        char *data = keep(gpu::device_memory(size));
        return {data, kvloft::register_cuda(store, 0, data, size)};
    }
    // The last write is still in flight when this returns, so a publish must wait for it.
    void write(char *to, const void *from, size_t size) override {
        stream_.synchronize();
        stream_.copy(to, std::memcpy(bounce_.get(), from, size), size);
    }
    void read(void *to, const char *from, size_t size) override {
        stream_.copy(bounce_.get(), from, size);
        stream_.synchronize();
        std::memcpy(to, bounce_.get(), size);
    }

    void synchronize() override { stream_.synchronize(); }
    bool follow(const kvloft::Transfer &load, uint32_t layer) override {
        return load.wait_layer_on(stream_.get(), layer, 1);
    }

private:
    std::shared_ptr<char> bounce_ = gpu::pinned_memory(1 << 20);
    gpu::Stream stream_;
};
#endif

inline std::unique_ptr<HostMemory> best_memory() {
#ifdef WITH_CUDA
    if (gpu::start()) return std::make_unique<DeviceMemory>();
#endif
    return std::make_unique<HostMemory>();
}

#endif
