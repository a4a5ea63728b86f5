// Put and get through the C ABI, beside bare clients. The sides take turns, and each row is the median call.
#include <array>
#include <csignal>
#include <optional>

#include "sides.hpp"

using namespace bench;

namespace {

// Seconds for each put call, and for each get call.
using Times = std::array<std::vector<double>, 2>;

struct Case {
    size_t size, batch;
    std::string name() const { return size_name(size) + " x " + std::to_string(batch); }
};

std::vector<Case> cases(const Flags &flags, size_t least_size) {
    std::vector<Case> all;
    for (size_t size : {4 * KiB, 64 * KiB, MiB, 8 * MiB})
        for (size_t batch : {1, 32, 128})
            if (size >= least_size && flags.wants(Case{size, batch}.name())) all.push_back({size, batch});
    return all;
}

struct Bench {
    Flags flags;
    Report report{flags};
    Buffer source{GiB}, target{GiB};

    // Moves new objects out and back, and removes them.
    void run_round(Side &side, Case shape, Times &times) {
        const size_t calls =
            std::clamp<size_t>(64 * MiB / (shape.size * shape.batch), 1, shape.batch == 1 ? 200 : 20);
        const auto names = fresh_names(calls * shape.batch);
        auto out = items_for(names, source.data(), shape.size),
             in = items_for(names, target.data(), shape.size);
        const size_t last = (names.size() - 1) * shape.size;
        target.data()[last] = ~source.data()[last];
        for (size_t at = 0; at < names.size(); at += shape.batch)
            times[0].push_back(seconds([&] { side.put({&out[at], shape.batch}); }));
        for (size_t at = 0; at < names.size(); at += shape.batch)
            times[1].push_back(seconds([&] { side.get({&in[at], shape.batch}); }));
        require(std::memcmp(target.data() + last, source.data() + last, shape.size) == 0,
                "a get gave other bytes");
        side.clear();
    }

    void rows(Case shape, const Times &ours, const Times &peer, const std::string &against) {
        const auto rate = [&](const std::vector<double> &times) {
            return shape.size * shape.batch / 1e9 / median(times);
        };
        report.row("put " + shape.name(), "GB/s", rate(ours[0]), rate(peer[0]), against, Better::Higher);
        report.row("get " + shape.name(), "GB/s", rate(ours[1]), rate(peer[1]), against, Better::Higher);
    }

    std::vector<Times> take_turns(const std::vector<Side *> &sides, Case shape) {
        const bool is_long = shape.size * shape.batch > 128 * MiB;
        std::vector<Times> times(sides.size());
        for (int round = 0; round < (flags.quick ? 5 : 9) - (is_long ? 4 : 0); round++)
            for (size_t side = 0; side < sides.size(); side++) run_round(*sides[side], shape, times[side]);
        return times;
    }

    // Mooncake's checksum is set for a whole process, so this side runs in one of its own.
    void serve_as_checksum_peer() {
        BareMooncake bare(source, target);
        for (Case shape : cases(flags, MiB)) {
            Times times;
            run_round(bare, shape, times);
            std::printf("%g %g\n", median(times[0]), median(times[1]));
        }
    }

    void against_mooncake(const std::string &scratch, const std::string &url) {
        Kvloft local(scratch + "/kv?size=1100M&objects=10000", source, target, false);
        Kvloft lending(url, source, target, true), blocking(url, source, target, false);
        BareMooncake bare(source, target);
        Times warm_up;
        run_round(bare, {8 * MiB, 128}, warm_up);
        std::vector<Times> large;
        for (Case shape : cases(flags, 0)) {
            std::vector<Side *> sides = {&bare, &lending, &local};
            if (shape.size >= MiB && !flags.quick) sides.push_back(&blocking);
            const auto times = take_turns(sides, shape);
            rows(shape, times[1], times[0], "mooncake-direct");
            const bool is_single_page = shape.size == 4 * KiB && shape.batch == 1;
            rows(shape, times[2], times[0],
                 shape.size >= MiB ? "mooncake-peer-large"
                 : is_single_page  ? "mooncake-peer-small"
                                   : "report:mooncake-peer");
            if (times.size() > 3) rows(shape, times[3], times[0], "report:mooncake-direct-blocking");
            if (shape.size >= MiB) large.push_back(times[1]);
        }

        setenv("ONLY", flags.only.c_str(), 1);
        FILE *peer = popen("MOONCAKE_STORE_CHECKSUM=1 exec /proc/$PPID/exe --only \"$ONLY\"", "r");
        for (size_t index = 0; index < large.size(); index++) {
            Times times{{{0}, {0}}};
            require(std::fscanf(peer, "%lg %lg", &times[0][0], &times[1][0]) == 2,
                    "the checksum peer failed");
            rows(cases(flags, MiB)[index], large[index], times, "mooncake-checksum");
        }
        pclose(peer);
    }

    void against_valkey(const std::string &url) {
        BareValkey bare;
        // Its objects are removed as the peer's are, so that the server frees nothing while it is timed.
        struct Ours : Kvloft {
            using Kvloft::Kvloft;
            void clear() override { BareValkey().clear(); }
        } ours(url, source, target, false);
        Times warm_up;
        run_round(bare, {8 * MiB, 128}, warm_up);
        for (Case shape : cases(flags, 0)) {
            const auto times = take_turns({&bare, &ours}, shape);
            rows(shape, times[1], times[0], "valkey-direct");
        }
    }

    // The tails of what an engine's thread waits for, with the server frozen and with it running.
    void latencies(const std::string &scratch, const std::string &url, pid_t server) {
        const auto store = kvloft::Store::connect(scratch + "/stack?size=256M;" + url);
        double submits[2], hits[2];
        for (int is_frozen : {0, 1}) {
            if (is_frozen) kill(server, SIGSTOP);
            const auto names = fresh_names(3000);
            auto out = items_for(names, source.data(), 64 * KiB),
                 in = items_for(names, target.data(), 64 * KiB);
            std::vector<double> submit_times, hit_times;
            for (size_t at = 0; at < names.size(); at++) {
                std::optional<kvloft::Operation> put;
                submit_times.push_back(seconds([&] { put = store.submit_put({&out[at], 1}); }));
                put->wait();
                hit_times.push_back(seconds([&] { store.get({&in[at], 1}); }));
                require(in[at].done(), "a hit was lost");
            }
            submits[is_frozen] = quantile(submit_times, 0.99) * 1e6;
            hits[is_frozen] = quantile(hit_times, 0.99) * 1e6;
            kill(server, SIGCONT);
            store.flush();
        }
        report.row("p99 of a submit, server frozen", "us", submits[1], submits[0], "report:server-running",
                   Better::Lower);
        report.row("p99 of a 64KiB RAM hit, server frozen", "us", hits[1], hits[0], "report:server-running",
                   Better::Lower);
    }
};

}  // namespace

int main(int argc, char **argv) {
    Bench bench{Flags(argc, argv)};
    const auto &operands = bench.flags.operands;
    if (std::getenv("MOONCAKE_STORE_CHECKSUM")) return bench.serve_as_checksum_peer(), 0;
    require(operands.size() == 4, "give a directory, the two servers' URLs and Valkey's process id");
    bench.against_mooncake(operands[0], operands[1]);
    bench.against_valkey(operands[2]);
    bench.latencies(operands[0], operands[2], std::stoi(operands[3]));
}
