// Bytes and ordering on a CUDA device: a real one, or the double. The argument is a fresh directory.
#include <atomic>

#include "rig.hpp"

namespace {

std::string directory;
const Geometry ordinary{4, 16, 4096};

// Holds a stream back until it is opened, as a long kernel would.
class Gate {
public:
    explicit Gate(const gpu::Stream &stream) : stream_(stream) {
        const auto wait = [](void *is_open) {
            // A host that blocks on the stream then fails a check, and does not hang.
            const double deadline = now_ms() + 20000;
            while (!*static_cast<std::atomic<bool> *>(is_open) && now_ms() < deadline) usleep(100);
        };
        gpu::check(cuLaunchHostFunc(stream.get(), wait, &is_open_));
    }
    void open() { is_open_ = true; }
    ~Gate() { open(), stream_.synchronize(); }

private:
    const gpu::Stream &stream_;
    std::atomic<bool> is_open_{false};
};

void pages_survive_a_change_of_layout(const Geometry &from, const Geometry &to) {
    const Session session(directory);
    const Rig source(from, 1);
    const auto pool = source.pool(session.store);
    const Bytes blocks = source.blocks(sources);
    CHECK(session.save(pool, sources).finish().n_good == 3 && session.stored() == blocks);
    for (const int way : {0, 1, 2}) {
        const Rig target(to, 2);
        const Bytes others = target.blocks({0, 3});
        const auto other_pool = target.pool(session.store);
        if (way == 2) pool.copy_to(sources, other_pool, targets).wait();
        else CHECK(session.load(other_pool, targets, way == 1).finish().n_good == 3);
        CHECK(target.blocks(targets) == blocks && target.blocks({0, 3}) == others);
    }
}

// Every row is two runs of one byte, so there are more tiles than a table holds.
void a_page_may_take_several_launches() {
    const Session session(directory);
    const uint64_t pairs = 40000;
    const Rig rig({1, 1, 2 * pairs}, 1);
    const auto region = kvloft::register_cuda(session.store, 0, rig.device.get(), rig.geometry.size());
    const std::vector<kvloft::Plane> zipped{{0, {region, 0}, 2 * pairs, 1, {{pairs, 1}, {2, pairs}}}};
    const kvloft::Pool pool(session.store, zipped, Geometry::pages);
    CHECK(session.save(pool, {3}).finish().n_good == 1);
    const Bytes page = rig.blocks({3}), stored = session.stored();
    for (uint64_t at = 0; at < 2 * pairs; at++) CHECK(stored[at] == page[at % 2 * pairs + at / 2]);
    CHECK(session.load(pool, {0}, false).finish().n_good == 1 && rig.blocks({0}) == page);
}

void a_pool_may_lie_partly_on_the_host() {
    const Session session(directory);
    const Rig rig(ordinary, 1);
    Bytes host(ordinary.size(), 'h');
    auto planes = ordinary.planes(kvloft::register_cuda(session.store, 0, rig.device.get(), ordinary.size()));
    planes[3].region = session.store.register_region(host.data(), host.size());
    const kvloft::Pool pool(session.store, planes, ordinary.pages);
    Bytes block = rig.blocks({3});
    std::fill(block.begin() + block.size() / 4 * 3, block.end(), 'h');
    CHECK(session.save(pool, {3}).finish().n_good == 1 && session.stored() == block);

    const Numbers page{3};
    const auto view = pool.view(page, 1);
    const auto span = view.spans().at(0);
    CHECK(span.memory_type == KVLOFT_MEMORY_CUDA && span.device_id == 0);
    CHECK(span.data == rig.device.get() + ordinary.size() / 4 + 3 * 4096);
    CHECK(view.nixl_descriptors(KVLOFT_NIXL_VRAM).size() == 16 &&
          view.nixl_descriptors(KVLOFT_NIXL_DRAM).empty());
    CHECK(pool.nixl_regions(KVLOFT_NIXL_VRAM).at(0).addr == gpu::address(rig.device.get()));
}

// Each copy needs one pool's staging for reading and the other's for writing.
void transfers_in_both_directions_share_the_staging() {
    const Session session(directory);
    const Rig one(ordinary, 1), other({4, 256, 256}, 2);
    const auto first = one.pool(session.store), second = other.pool(session.store);
    const Numbers zero{0}, from{1}, to{2}, loaded{3};
    CHECK(session.save(first, zero).finish().n_good == 1);
    for (int round = 0; round < 10; round++) {
        const auto there = first.copy_to(from, second, to), back = second.copy_to(from, first, to);
        const auto load = session.load(first, loaded, true), other_load = session.load(second, loaded, false);
        there.wait(), back.wait(), load.operation().wait(), other_load.operation().wait();
    }
    CHECK(one.blocks(to) == other.blocks(from) && other.blocks(to) == one.blocks(from));
    CHECK(one.blocks(loaded) == one.blocks(zero) && other.blocks(loaded) == one.blocks(zero));
}

void a_save_waits_for_the_engines_event() {
    const Session session(directory);
    const Rig rig(ordinary, 1);
    const auto pool = rig.pool(session.store);
    Gate gate(rig.stream);
    rig.enqueue_fill(2);
    const CUevent written = rig.stream.mark();

    const auto cancelled = session.save(pool, sources, written);
    cancelled.operation().cancel();
    CHECK(cancelled.finish().n_good == 0 && cancelled.operation().poll().status == KVLOFT_ERROR_CANCELLED);
    kvloft::SaveOptions hurried;
    hurried.after_event = written;
    hurried.timeout = std::chrono::milliseconds(200);
    CHECK(throws(KVLOFT_ERROR_TIMEOUT, "",
                 [&] { pool.save(session.cache, session.sequence, sources, hurried).operation().wait(); }));

    const auto save = session.save(pool, sources, written);
    CHECK(is_still_running(save) && session.stored().empty());
    CHECK(throws(KVLOFT_ERROR_BUSY, "page 3 is busy", [&] { pool.writable_view(sources); }));
    gate.open();
    CHECK(save.finish().n_good == 3 && session.stored() == ordinary.blocks(rig.mirror.get(), sources));
}

void a_load_follows_the_engines_event_and_leads_its_stream() {
    const Session session(directory);
    const Rig source(ordinary, 1), target(ordinary, 2);
    const auto pool = target.pool(session.store);
    CHECK(session.save(source.pool(session.store), sources).finish().n_good == 3);

    // The engine's last write to the pages is late, and must not land on top of the load.
    Gate gate(target.stream);
    target.enqueue_fill(3);
    const auto load = session.load(pool, targets, true, target.stream.mark());
    CHECK(is_still_running(load) && !load.wait_layer_on(target.stream.get(), 0) && !load.wait_layer(0));
    gate.open();
    const uint64_t layer_size = ordinary.size() / ordinary.layers;
    for (uint32_t layer = 0; layer < ordinary.layers; layer++) {
        CHECK(load.wait_layer_on(target.stream.get(), layer, 60000));
        target.stream.copy(target.mirror.get() + layer * layer_size, target.device.get() + layer * layer_size,
                           layer_size);
    }
    target.stream.synchronize();
    CHECK(ordinary.blocks(target.mirror.get(), targets) == session.stored());
    CHECK(load.wait_layer(3, 60000) && load.finish().n_good == 3);
}

// A pool over the mirror shows what the host makes of the same bytes. The pages take more than a staging
// slot.
void exports_pass_through_the_device(uint32_t encoding) {
    Session session(directory);
    const Rig source({3, 1, MIB}, 1), target({3, 4096, 256, 64}, 2);
    const auto typed = [&](const Rig &rig, bool is_on_device) {
        const uint64_t size = rig.geometry.size();
        auto planes =
            rig.geometry.planes(is_on_device ? kvloft::register_cuda(session.store, 0, rig.device.get(), size)
                                             : session.store.register_region(rig.mirror.get(), size));
        for (auto &plane : planes) plane.element = KVLOFT_ELEMENT_F16;
        return kvloft::Pool(session.store, planes, Geometry::pages);
    };
    session.sequence.advance(KVLOFT_STEP_PREFILL, 0, sources.size());
    const auto from = typed(source, true), to = typed(target, true), host = typed(source, false);
    kvloft::SpaceState space(session.cache, session.sequence);
    const auto sizing = space.pages(host, sources).size(encoding);
    std::vector<uint8_t> expected(sizing.size), exported(sizing.size);
    space.snapshot(sizing, expected).wait();
    space.pages(from, sources).demote(sizing, exported).wait();
    CHECK(exported == expected);

    const Bytes before = target.blocks(targets);
    exported.back() ^= 1;
    CHECK(
        throws(KVLOFT_ERROR_DAMAGED, "payload", [&] { space.pages(to, targets).promote(exported).wait(); }));
    CHECK(target.blocks(targets) == before);
    {
        Gate gate(target.stream);
        target.enqueue_fill(3);
        const auto promote = space.after(target.stream.mark()).promote(expected);
        CHECK(!promote.wait_for(std::chrono::milliseconds(40)).done);
        CHECK(kvloft_sequence_free(session.sequence.handle()) == KVLOFT_ERROR_BUSY);
        gate.open();
        promote.wait();
    }
    space.pages(host, targets).after(nullptr).restore(expected).wait();
    CHECK(target.blocks(targets) == source.geometry.blocks(source.mirror.get(), targets));
}

void the_callers_context_is_left_alone() {
    const Session session(directory);
    const Rig rig(ordinary, 1);
    CUcontext own, after;
    gpu::check(cuCtxGetCurrent(&own));
    for (const CUcontext context : {CUcontext(nullptr), own}) {
        gpu::check(cuCtxSetCurrent(context));
        {
            const auto pool = rig.pool(session.store);
            auto request = kvloft::detail::sized<kvloft_copy_request>();
            request.from = request.to = pool.handle();
            request.from_pages = &sources[0];
            request.to_pages = &targets[0];
            request.n_pages = 1;
            OK(kvloft_pool_copy(&request, nullptr));
        }
        gpu::check(cuCtxGetCurrent(&after));
        CHECK(after == context);
    }
    CHECK(rig.blocks({sources[0]}) == rig.blocks({targets[0]}));
}

void memory_that_is_not_on_the_device_is_refused() {
    const Session session(directory);
    const Rig rig(ordinary, 1);
    const auto refused = [&](const char *cause, uint32_t device, void *data, uint64_t size) {
        return throws(KVLOFT_ERROR_INVALID, cause,
                      [&] { kvloft::register_cuda(session.store, device, data, size); });
    };
    CHECK(refused("not CUDA device memory", 0, directory.data(), 1));
    CHECK(refused("not CUDA device memory", 0, rig.mirror.get(), 1));
    CHECK(refused("not CUDA device memory", 0, rig.device.get(), 1ull << 44));
    CHECK(refused("on device 0, not device 1", 1, rig.device.get(), 1));
}

}  // namespace

int main(int argc, char **argv) {
    CHECK(argc == 2 && gpu::start());
    directory = argv[1];
    // Between them these use every width of unit, runs longer and shorter than a tile, and a page that is
    // larger than a staging slot.
    pages_survive_a_change_of_layout({3, 1, 96000}, {3, 3000, 32});
    pages_survive_a_change_of_layout({2, 100, 24}, {2, 200, 12});
    pages_survive_a_change_of_layout({2, 2, 9001, 2}, {2, 9001, 2, 4});
    pages_survive_a_change_of_layout({3, 1, 3 * MIB}, {3, 12288, 256});
    a_page_may_take_several_launches();
    a_pool_may_lie_partly_on_the_host();
    transfers_in_both_directions_share_the_staging();
    a_save_waits_for_the_engines_event();
    a_load_follows_the_engines_event_and_leads_its_stream();
    exports_pass_through_the_device(KVLOFT_ENCODING_LOSSLESS);
    exports_pass_through_the_device(KVLOFT_ENCODING_Q8);
    the_callers_context_is_left_alone();
    memory_that_is_not_on_the_device_is_refused();
}
