// Verified saves and loads of device pages on tmpfs, against the driver's own copies to and from pinned
// memory. Operands: a directory on tmpfs, and the bytes to move.
#include <thread>

#include "geometry.hpp"
#include "gpu.hpp"

namespace {

using bench::Geometry;

// A peer that pays for every run is timed on as many leading pages as have this many.
constexpr size_t max_peer_runs = 1 << 19;

struct Copies {
    std::vector<CUdeviceptr> to, from;
    std::vector<size_t> sizes;
    // How many times the bytes of these copies go into the whole pool's.
    double scale;

    Copies(Geometry geometry, char *device, char *pinned, bool saves) {
        const size_t all = geometry.pages.size();
        geometry.pages.resize(std::clamp<size_t>(max_peer_runs / geometry.runs.size(), 1, all));
        scale = static_cast<double>(all) / geometry.pages.size();
        geometry.each_run([&](uint64_t at, uint64_t stored, uint64_t size) {
            (saves ? from : to).push_back(gpu::address(device + at));
            (saves ? to : from).push_back(gpu::address(pinned + stored));
            sizes.push_back(size);
        });
    }

    void one_by_one(CUstream stream) const {
        for (size_t run = 0; run < sizes.size(); run++)
            gpu::check(cuMemcpyAsync(to[run], from[run], sizes[run], stream));
    }

    // False if the toolkit or the driver is older than the call.
    bool batched([[maybe_unused]] CUstream stream) {
#if CUDA_VERSION >= 12080
        CUmemcpyAttributes attributes{};
        attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
        size_t first = 0;
        // Looked up at run time, so that the other rows still run on an older driver.
        void *found = nullptr;
        if (cuGetProcAddress("cuMemcpyBatchAsync", &found, CUDA_VERSION >= 13000 ? 13000 : 12080, 0,
                             nullptr) ||
            !found)
            return false;
        const auto copy = reinterpret_cast<decltype(&cuMemcpyBatchAsync)>(found);
#if CUDA_VERSION >= 13000
        gpu::check(copy(to.data(), from.data(), sizes.data(), sizes.size(), &attributes, &first, 1, stream));
#else
        size_t failed;
        gpu::check(copy(to.data(), from.data(), sizes.data(), sizes.size(), &attributes, &first, 1, &failed,
                        stream));
#endif
        return true;
#else
        return false;
#endif
    }
};

}  // namespace

int main(int argc, char **argv) {
    const bench::Flags flags(argc, argv);
    if (!gpu::start()) {
        std::fprintf(stderr, "there is no CUDA device, so the GPU rows are left out\n");
        return 0;
    }
    const uint64_t total = std::stoull(flags.operands.at(1));
    const auto device = gpu::device_memory(total), pinned = gpu::pinned_memory(total);
    const gpu::Stream stream;
    const auto store = bench::connect_store(flags.operands.at(0), total,
                                            std::clamp(std::thread::hardware_concurrency(), 1u, 8u));
    const auto timed = [&](auto &&enqueue) {
        return bench::seconds([&] { enqueue(), stream.synchronize(); });
    };
    const auto copy_all = [&](uint64_t bytes, bool to_host) {
        return timed([&] {
            stream.copy((to_host ? pinned : device).get(), (to_host ? device : pinned).get(), bytes);
        });
    };
    bench::Report report(flags);

    for (const auto &geometry : bench::geometries(total)) {
        if (!flags.wants(geometry.label())) continue;
        const uint64_t bytes = geometry.bytes();
        const bench::Engine engine(store, geometry, kvloft::register_cuda(store, 0, device.get(), total));
        bench::write_pattern(pinned.get(), bytes);
        copy_all(bytes, false);
        engine.save_seconds();
        std::memset(pinned.get(), 0, bytes);
        copy_all(bytes, false);
        engine.load_seconds();
        copy_all(bytes, true);
        bench::require_pattern(pinned.get(), bytes);

        for (const bool saves : {true, false}) {
            Copies copies(geometry, device.get(), pinned.get(), saves);
            const bool can_batch = copies.batched(stream.get());
            stream.synchronize();
            const auto rates =
                bench::rates(bytes, flags.quick ? 3 : 5,
                             {[&] { return saves ? engine.save_seconds() : engine.load_seconds(); },
                              [&] { return copy_all(bytes, saves); },
                              [&] { return copies.scale * timed([&] { copies.one_by_one(stream.get()); }); },
                              [&] { return copies.scale * timed([&] { copies.batched(stream.get()); }); }});
            const auto row = [&](double peer, const char *against) {
                report.row((saves ? "gpu save " : "gpu load ") + geometry.label(), "GB/s", rates[0], peer,
                           against, bench::Better::Higher);
            };
            row(rates[1], "cuda-contiguous");
            row(rates[2], geometry.shortest_run() <= 32 << 10 ? "cuda-runs" : "report:cuda-runs");
            if (can_batch) row(rates[3], "report:cuda-batch");
        }
    }
}
