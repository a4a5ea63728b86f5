// The little of the CUDA driver API that an engine needs around kvloft.
#ifndef PAGED_GPU_HPP
#define PAGED_GPU_HPP

#include <cuda.h>

#include <memory>
#include <stdexcept>
#include <string>

namespace gpu {

inline void check(CUresult result) {
    const char *name = nullptr;
    if (result == CUDA_SUCCESS) return;
    cuGetErrorName(result, &name);
    throw std::runtime_error(std::string("CUDA: ") + (name ? name : "unknown error"));
}

// Makes device 0's primary context current. False if there is no device.
inline bool start() {
    CUdevice device;
    CUcontext context;
    if (cuInit(0) != CUDA_SUCCESS || cuDeviceGet(&device, 0) != CUDA_SUCCESS) return false;
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxSetCurrent(context));
    return true;
}

inline CUdeviceptr address(const void *data) { return reinterpret_cast<CUdeviceptr>(data); }

inline std::shared_ptr<char> device_memory(size_t size) {
    CUdeviceptr memory;
    check(cuMemAlloc(&memory, size));
    return {reinterpret_cast<char *>(memory), [](char *data) { cuMemFree(address(data)); }};
}

inline std::shared_ptr<char> pinned_memory(size_t size) {
    void *memory;
    check(cuMemHostAlloc(&memory, size, 0));
    return {static_cast<char *>(memory), cuMemFreeHost};
}

class Stream {
public:
    Stream() {
        check(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
        check(cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING));
    }
    Stream(const Stream &) = delete;
    ~Stream() {
        cuEventDestroy(event_);
        cuStreamDestroy(stream_);
    }

    CUstream get() const { return stream_; }
    void copy(void *to, const void *from, size_t size) const {
        check(cuMemcpyAsync(address(to), address(from), size, stream_));
    }
    // The stream's one event, recorded after all that is enqueued.
    CUevent mark() const {
        check(cuEventRecord(event_, stream_));
        return event_;
    }
    void synchronize() const { check(cuStreamSynchronize(stream_)); }

private:
    CUstream stream_;
    CUevent event_;
};

}  // namespace gpu

#endif
