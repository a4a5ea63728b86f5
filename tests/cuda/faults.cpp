// What only the double can show: failures, leaks, counts of calls, and work that is held up on the device.
// The argument is a fresh directory.
#include "double.hpp"
#include "rig.hpp"

namespace {

std::string directory;
// Two stripes a page, and so two signals a load.
const Geometry small{2, 2, 40 * KIB};

// Runs the work with its first call to the driver failing, then its second, until it needs no more.
template <class Work>
void fail_each_call(Work &&work) {
    long failures = 0;
    for (bool has_failed = true; has_failed; failures += has_failed) {
        const long objects = the_double.objects, pinned = the_double.pinned_bytes;
        the_double.calls_until_failure = failures + 1;
        const bool succeeded = work();
        has_failed = the_double.calls_until_failure.exchange(0) <= 0;
        CHECK(succeeded == !has_failed);
        CHECK(the_double.unfinished_kernels == 0 && the_double.objects == objects &&
              the_double.pinned_bytes == pinned);
    }
    CHECK(failures >= 3);
}

void a_failed_call_is_a_named_error_and_leaks_nothing() {
    const Session session(directory);
    const Rig source(small, 1);
    the_double.hides_contexts = true;
    fail_each_call([&] {
        const Session own(directory);
        return !throws(KVLOFT_ERROR_IO, "failed with an unknown error (999)",
                       [&] { source.pool(own.store); });
    });
    const auto pool = source.pool(session.store);
    the_double.hides_contexts = false;

    const Bytes blocks = source.blocks(sources);
    const auto leading = [&](uint32_t count) {
        return Bytes(blocks.begin(), blocks.begin() + count * small.page_bytes());
    };
    const CUevent written = source.stream.mark();
    fail_each_call([&] {
        session.store.purge_prefix("");
        const auto save = session.save(pool, sources, written);
        const uint32_t good = save.finish().n_good;
        CHECK(the_double.unfinished_kernels == 0 && session.stored() == leading(good));
        return good == 3 && save.operation().poll().status == KVLOFT_OK;
    });

    const Rig target(small, 2);
    const auto other_pool = target.pool(session.store);
    for (const bool by_layers : {false, true})
        fail_each_call([&] {
            target.enqueue_fill(2);
            target.stream.synchronize();
            const auto load = session.load(other_pool, targets, by_layers);
            const uint32_t good = load.finish().n_good;
            CHECK(the_double.unfinished_kernels == 0);
            CHECK(target.blocks(Numbers(targets.begin(), targets.begin() + good)) == leading(good));
            return good == 3 && load.operation().poll().status == KVLOFT_OK;
        });
    CHECK(session.stored() == blocks);
}

void a_kernel_that_faults_stores_nothing_and_loads_nothing() {
    const Session session(directory);
    const Rig rig(small, 1);
    const auto pool = rig.pool(session.store);
    const auto faults = [](auto &&start) {
        the_double.kernels_until_fault = 1;
        const kvloft::Transfer transfer = start();
        CHECK(transfer.finish().n_good == 0);
        CHECK(throws(KVLOFT_ERROR_IO, "CUDA_ERROR_ILLEGAL_ADDRESS", [&] { transfer.operation().wait(); }));
        the_double.has_faulted = false;
    };
    faults([&] { return session.save(pool, sources); });
    CHECK(session.stored().empty() && session.save(pool, sources).finish().n_good == 3);
    faults([&] { return session.load(pool, targets, false); });
    faults([&] { return session.load(pool, targets, true); });
    CHECK(session.stored().size() == 3 * small.page_bytes());
}

void a_slow_device_holds_up_the_stream_and_not_the_host() {
    const Session session(directory);
    const Rig source(small, 1), target(small, 2);
    const auto pool = target.pool(session.store);
    CHECK(session.save(source.pool(session.store), sources).finish().n_good == 3);
    const long waits = blocking_calls();

    the_double.kernels_are_paused = true;
    const auto load = session.load(pool, targets, true);
    CHECK(load.wait_layer_on(target.stream.get(), 1, 60000) && !load.wait_layer(0, 10));
    target.enqueue_download();
    const CUevent computed = target.stream.mark();
    load.operation().cancel();
    CHECK(is_still_running(load) && cuEventQuery(computed) == CUDA_ERROR_NOT_READY);
    CHECK(throws(KVLOFT_ERROR_BUSY, "busy", [&] { pool.view(targets); }));
    the_double.kernels_are_paused = false;

    load.finish();
    CHECK(the_double.unfinished_kernels == 0 && blocking_calls() == waits);
    target.stream.synchronize();
    CHECK(small.blocks(target.mirror.get(), targets) == session.stored());
}

void a_load_that_waits_for_staging_keeps_its_deadline() {
    const Session session(directory);
    const Rig rig(small, 1);
    const auto pool = rig.pool(session.store);
    CHECK(session.save(pool, sources).finish().n_good == 3 &&
          session.load(pool, sources, false).finish().n_good == 3);
    const Bytes before = rig.blocks({1, 2});

    // The first load keeps the staging memory, so the second runs out of time before it has read anything.
    the_double.kernels_are_paused = true;
    const auto first = session.load(pool, {0}, true);
    CHECK(first.wait_layer_on(rig.stream.get(), 0, 60000));
    const auto second = pool.load(session.cache, session.cache.acquire(session.sequence), Numbers{1, 2},
                                  {0, true, nullptr, std::chrono::milliseconds(20)});
    CHECK(second.finish().n_good == 0 && second.operation().poll().status == KVLOFT_ERROR_TIMEOUT);
    CHECK(second.wait_layer(1));
    the_double.kernels_are_paused = false;
    CHECK(first.finish().n_good == 1 && rig.blocks({1, 2}) == before);
}

void many_runs_cost_few_calls_and_fixed_memory_even_during_a_capture() {
    const Session session(directory);
    const Rig rig({32, 1024, 32}, 1);
    const CUevent written = rig.stream.mark();
    const long before = the_double.pinned_bytes;
    the_double.is_capturing = true;
    {
        const auto pool = rig.pool(session.store);
        const long pinned = the_double.pinned_bytes, calls = the_double.calls;
        CHECK(pinned - before == 36 * MIB);
        CHECK(session.save(pool, sources, written).finish().n_good == 3);
        CHECK(session.load(pool, targets, false).finish().n_good == 3);
        CHECK(the_double.calls - calls < 20 && the_double.pinned_bytes == pinned);
    }
    the_double.is_capturing = false;
    CHECK(the_double.pinned_bytes == before);
}

void a_pool_may_lie_on_two_devices() {
    const Session session(directory);
    const Rig first(small, 1);
    CUcontext context;
    gpu::check(cuDevicePrimaryCtxRetain(&context, 1));
    gpu::check(cuCtxPushCurrent(context));
    const Rig second(small, 2);
    gpu::check(cuCtxPopCurrent(&context));

    auto planes = small.planes(kvloft::register_cuda(session.store, 0, first.device.get(), small.size()));
    planes[1].region = kvloft::register_cuda(session.store, 1, second.device.get(), small.size());
    const kvloft::Pool pool(session.store, planes, small.pages);
    const auto block = [&](uint32_t page) {
        Bytes bytes = second.blocks({page});
        std::copy_n(first.blocks({page}).begin(), bytes.size() / 2, bytes.begin());
        return bytes;
    };
    CHECK(session.save(pool, {3}).finish().n_good == 1 && session.stored() == block(3));
    CHECK(session.load(pool, {0}, true).finish().n_good == 1 && block(0) == block(3));
    CHECK(pool.nixl_regions(KVLOFT_NIXL_VRAM).at(1).dev_id == 1);
}

}  // namespace

int main(int argc, char **argv) {
    CHECK(argc == 2);
    directory = argv[1];
    if (!gpu::start()) {
        const Session session(directory);
        CHECK(throws(KVLOFT_ERROR_UNSUPPORTED,
                     "no usable CUDA device: cuInit failed with CUDA_ERROR_NO_DEVICE",
                     [&] { kvloft::register_cuda(session.store, 0, directory.data(), 1); }));
        return 0;
    }
    a_failed_call_is_a_named_error_and_leaks_nothing();
    a_kernel_that_faults_stores_nothing_and_loads_nothing();
    a_slow_device_holds_up_the_stream_and_not_the_host();
    a_load_that_waits_for_staging_keeps_its_deadline();
    many_runs_cost_few_calls_and_fixed_memory_even_during_a_capture();
    a_pool_may_lie_on_two_devices();
}
