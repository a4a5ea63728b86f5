// A double of libcuda.so.1 with two devices, built against NVIDIA's cuda.h. Each stream is a thread,
// the host cannot touch device memory, and a use that the driver's manual forbids aborts the process.
#include "double.hpp"

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "ptx.hpp"

Double the_double;

using Flag = std::shared_ptr<std::atomic<bool>>;

struct CUctx_st {
    int device;
};
struct CUevent_st {
    CUcontext context;
    Flag done;
};
struct CUfunc_st {
    CUcontext context;
    ptx::Kernel kernel;
};
struct CUmod_st : CUfunc_st {};

struct CUstream_st {
    CUcontext context;
    std::mutex mutex{};
    std::condition_variable wake{};
    // An empty job ends the stream.
    std::deque<std::function<void()>> jobs{};
    std::thread thread{[this] {
        while (const auto job = next()) job();
    }};

    std::function<void()> next() {
        std::unique_lock lock(mutex);
        wake.wait(lock, [this] { return !jobs.empty(); });
        auto job = std::move(jobs.front());
        jobs.pop_front();
        return job;
    }
    void push(std::function<void()> job) {
        const std::lock_guard lock(mutex);
        jobs.push_back(std::move(job));
        wake.notify_one();
    }
    Flag mark() {
        const auto done = std::make_shared<std::atomic<bool>>(false);
        push([done] { *done = true; });
        return done;
    }
};

namespace {

struct Allocation {
    uint64_t start, size;
    char *bytes;
    // NULL for pinned memory.
    CUcontext context;
};

CUctx_st primaries[] = {{0}, {1}};
std::mutex allocations_mutex;
std::vector<Allocation> allocations;
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local long waits;

void demand(bool holds, const char *rule) {
    if (holds) return;
    std::fprintf(stderr, "misuse of the CUDA driver: %s\n", rule);
    std::abort();
}

CUcontext current() {
    demand(!contexts.empty(), "the call needs a current context");
    return contexts.back();
}

CUstream own(CUstream stream) {
    demand(stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD,
           "the default stream was used");
    return stream;
}

void forbid_during_capture() {
    demand(!the_double.is_capturing || capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL,
           "the call ruins a capture");
}

void await(const Flag &done) {
    while (done && !*done) usleep(20);
}

CUresult state() { return the_double.has_faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS; }

CUresult block_until(const Flag &done) {
    forbid_during_capture();
    waits++;
    await(done);
    return state();
}

template <class Work>
CUresult fallible(Work &&work) {
    the_double.calls++;
    if (the_double.calls_until_failure.fetch_sub(1) == 1) return CUDA_ERROR_UNKNOWN;
    if (state() == CUDA_SUCCESS) work();
    return state();
}

template <class Object, class... Fields>
CUresult create(Object **out, Fields... fields) {
    return fallible([&] {
        *out = new Object{current(), fields...};
        the_double.objects++;
    });
}

template <class Object>
CUresult destroy(Object *object) {
    delete object;
    the_double.objects--;
    return CUDA_SUCCESS;
}

std::vector<Allocation> snapshot() {
    const std::lock_guard lock(allocations_mutex);
    return allocations;
}

const Allocation *find(const std::vector<Allocation> &all, uint64_t address, uint64_t size) {
    for (const auto &one : all)
        if (address >= one.start && address + size <= one.start + one.size) return &one;
    return nullptr;
}

uint64_t allocate(uint64_t size, CUcontext context) {
    forbid_during_capture();
    const auto map = [&](int protection) {
        return mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    };
    char *const bytes = static_cast<char *>(map(PROT_READ | PROT_WRITE));
    const auto start = reinterpret_cast<uint64_t>(context ? map(PROT_NONE) : bytes);
    if (!context) the_double.pinned_bytes += size;
    const std::lock_guard lock(allocations_mutex);
    allocations.push_back({start, size, bytes, context});
    return start;
}

CUresult release(uint64_t start) {
    forbid_during_capture();
    const std::lock_guard lock(allocations_mutex);
    const Allocation *found = find(allocations, start, 1);
    demand(found && found->start == start, "a free of what was not allocated");
    munmap(found->bytes, found->size);
    if (found->context) munmap(reinterpret_cast<void *>(start), found->size);
    else the_double.pinned_bytes -= found->size;
    allocations.erase(allocations.begin() + (found - allocations.data()));
    return CUDA_SUCCESS;
}

void run_kernel(CUfunction function, unsigned blocks, unsigned threads,
                const std::vector<uint64_t> &arguments) {
    while (the_double.kernels_are_paused) usleep(20);
    if (the_double.kernels_until_fault.fetch_sub(1) == 1) the_double.has_faulted = true;
    const auto all = snapshot();
    if (!the_double.has_faulted)
        function->kernel.run(blocks, threads, arguments, [&](uint64_t address, uint64_t size) {
            const Allocation *found = find(all, address, size);
            demand(found && (!found->context || found->context == function->context),
                   "a kernel left its memory");
            demand(address % size == 0, "a kernel's access is misaligned");
            return found->bytes + (address - found->start);
        });
    the_double.unfinished_kernels--;
}

}  // namespace

long blocking_calls() { return waits; }

CUresult cuInit(unsigned) {
    const char *visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return visible && !*visible ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_NO_DEVICE         ? "CUDA_ERROR_NO_DEVICE"
            : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                                                  : nullptr;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetProcAddress(const char *, void **found, int, cuuint64_t, CUdriverProcAddressQueryResult *) {
    return *found = nullptr, CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return ordinal > 1 ? CUDA_ERROR_INVALID_DEVICE : fallible([&] { *device = ordinal; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return fallible([&] { *context = &primaries[device], the_double.objects++; });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return the_double.objects--, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) {
    return contexts.assign(context ? 1 : 0, context), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext *out) {
    return *out = contexts.empty() ? nullptr : current(), CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) {
    return *context = current(), contexts.pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    return fallible([&] { current(), *least = 0, *greatest = -5; });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **answers,
                                CUdeviceptr address) {
    return fallible([&] {
        const auto all = snapshot();
        const Allocation *found = find(all, address, 1);
        const CUcontext context = found ? found->context : nullptr;
        for (unsigned at = 0; at < count; at++) {
            if (attributes[at] == CU_POINTER_ATTRIBUTE_CONTEXT)
                *static_cast<CUcontext *>(answers[at]) = the_double.hides_contexts ? nullptr : context;
            else if (attributes[at] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
                *static_cast<unsigned *>(answers[at]) = context ? CU_MEMORYTYPE_DEVICE
                                                        : found ? CU_MEMORYTYPE_HOST
                                                                : 0;
            else if (attributes[at] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
                *static_cast<int *>(answers[at]) = context ? context->device : -2;
            else demand(false, "an attribute that the double lacks");
        }
    });
}

CUresult cuMemAlloc(CUdeviceptr *start, size_t size) {
    return fallible([&] { *start = allocate(size, current()); });
}

CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) {
    demand(!(flags & CU_MEMHOSTALLOC_WRITECOMBINED), "write-combined memory has another address on a device");
    return fallible([&] { current(), *start = reinterpret_cast<void *>(allocate(size, nullptr)); });
}

CUresult cuMemFree(CUdeviceptr start) { return release(start); }
CUresult cuMemFreeHost(void *start) { return release(reinterpret_cast<uint64_t>(start)); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    const auto host = [all = snapshot(), size](CUdeviceptr address) {
        const Allocation *found = find(all, address, size);
        demand(found, "the double copies only device and pinned memory");
        return found->bytes + (address - found->start);
    };
    own(stream)->push([to = host(to), from = host(from), size] { std::memcpy(to, from, size); });
    return state();
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int) {
    demand(flags == CU_STREAM_NON_BLOCKING, "a stream synchronises with the default stream");
    return create(stream);
}

CUresult cuStreamDestroy(CUstream stream) {
    stream->push({});
    stream->thread.join();
    return destroy(stream);
}

CUresult cuStreamSynchronize(CUstream stream) { return block_until(own(stream)->mark()); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    return fallible([&] { own(stream)->push([done = event->done] { await(done); }); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
    return own(stream)->push([=] { function(data); }), state();
}

CUresult cuEventCreate(CUevent *event, unsigned) { return create(event, Flag()); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    demand(event->context == own(stream)->context, "an event is recorded in another context's stream");
    return fallible([&] { event->done = stream->mark(); });
}

CUresult cuEventQuery(CUevent event) {
    forbid_during_capture();
    return event->done && !*event->done ? CUDA_ERROR_NOT_READY : fallible([] {});
}

CUresult cuEventSynchronize(CUevent event) {
    return fallible([&] { block_until(event->done); });
}

CUresult cuModuleLoadData(CUmodule *module, const void *text) {
    return fallible([&] {
        *module = new CUmod_st{{current(), ptx::Kernel(static_cast<const char *>(text))}};
        the_double.objects++;
    });
}

CUresult cuModuleUnload(CUmodule module) { return destroy(module); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return module->kernel.name != name ? CUDA_ERROR_NOT_FOUND : fallible([&] { *function = module; });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned, CUstream stream,
                        void **given, void **extra) {
    demand(function->context == current() && own(stream)->context == current(), "a launch crosses contexts");
    demand(blocks && threads && threads <= 1024 && grid_y * grid_z * block_y * block_z == 1 && !extra,
           "a bad grid");
    std::vector<uint64_t> arguments;
    while (arguments.size() < function->kernel.parameters.size())
        arguments.push_back(*static_cast<uint64_t *>(given[arguments.size()]));
    return fallible([&] {
        the_double.unfinished_kernels++;
        stream->push([=] { run_kernel(function, blocks, threads, arguments); });
    });
}
