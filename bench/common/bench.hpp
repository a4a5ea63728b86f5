// What the C++ benchmarks share: their flags, a clock, and their rows.
#ifndef KVLOFT_BENCH_HPP
#define KVLOFT_BENCH_HPP

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace bench {

struct Flags {
    bool quick = false;
    bool json = false;
    std::string trace;
    // Runs only the cases whose names hold this text.
    std::string only;
    // What the benchmark's `run` script passes: paths, ports.
    std::vector<std::string> operands;

    Flags(int argc, char **argv) {
        for (int at = 1; at < argc; at++) {
            const std::string flag = argv[at];
            if (flag == "--quick") quick = true;
            else if (flag == "--json") json = true;
            else if (flag == "--trace" && at + 1 < argc) trace = argv[++at];
            else if (flag == "--only" && at + 1 < argc) only = argv[++at];
            else if (flag.rfind("--", 0) != 0) operands.push_back(flag);
            else {
                std::fprintf(stderr,
                             "bad flag %s; the flags are --quick, --json, --trace FILE, --only TEXT\n",
                             argv[at]);
                std::exit(2);
            }
        }
    }

    bool wants(const std::string &name) const { return name.find(only) != std::string::npos; }
};

inline void require(bool holds, std::string_view what) {
    if (!holds) {
        std::fprintf(stderr, "benchmark failed: %s\n", std::string(what).c_str());
        std::exit(1);
    }
}

template <class Work>
double seconds(Work &&work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double quantile(std::vector<double> values, double share) {
    std::sort(values.begin(), values.end());
    return values[std::min(values.size() - 1, static_cast<size_t>(share * values.size()))];
}

inline double median(const std::vector<double> &values) { return quantile(values, 0.5); }

inline std::string size_name(size_t bytes) {
    if (bytes % (1 << 20) == 0) return std::to_string(bytes >> 20) + "MiB";
    return bytes % 1024 == 0 ? std::to_string(bytes >> 10) + "KiB" : std::to_string(bytes) + "B";
}

enum class Better { Higher, Lower };

// Prints each row as it comes. For people, it ends with each peer's geometric mean and worst row.
class Report {
public:
    explicit Report(const Flags &flags) : json_(flags.json) {}

    void row(const std::string &name, const std::string &metric, double ours, double peer,
             const std::string &against, Better better) {
        const double ratio = better == Better::Higher ? ours / peer : peer / ours;
        std::printf(json_ ? "{\"case\":\"%s\",\"metric\":\"%s\",\"ours\":%.6g,\"peer\":%.6g,\"against\":\"%"
                            "s\",\"ratio\":%.4f}\n"
                          : "%-44s %-8s ours %10.4g  peer %10.4g  %-24s %6.2fx\n",
                    name.c_str(), metric.c_str(), ours, peer, against.c_str(), ratio);
        std::fflush(stdout);
        if (against.rfind("report:", 0) != 0) ratios_[against].push_back(ratio);
    }

    ~Report() {
        if (json_) return;
        for (const auto &[against, ratios] : ratios_) {
            double logs = 0;
            for (double ratio : ratios) logs += std::log(ratio);
            std::printf("against %-24s geometric mean %6.2fx, worst %6.2fx\n", against.c_str(),
                        std::exp(logs / ratios.size()), quantile(ratios, 0));
        }
    }

private:
    bool json_;
    std::map<std::string, std::vector<double>> ratios_;
};

}  // namespace bench

#endif
