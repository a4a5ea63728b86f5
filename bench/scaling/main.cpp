// usage: scaling DIRECTORY TOOL. Times each job at its usual size, at ten times that, and at a hundred.
#include "jobs.hpp"

int main(int argc, char **argv) {
    const bench::Flags flags(argc, argv);
    bench::require(flags.operands.size() == 2, "it takes a directory and the tool");
    bench::Report report(flags);
    for (const auto &job : scaling::jobs) {
        if (!flags.wants(job.name)) continue;
        const auto microseconds = [&](size_t n) {
            std::vector<double> times;
            const auto time = [&](const auto &work) { times.push_back(1e6 * bench::seconds(work)); };
            for (int round = 0; round < (flags.quick ? 3 : 7); round++)
                scaling::run(job, {n, flags.operands[0] + "/job", flags.operands[1], time});
            return bench::median(times);
        };
        double before = microseconds(job.usual);
        for (size_t n = 10 * job.usual; n <= std::min(100 * job.usual, job.most); n *= 10) {
            const double now = microseconds(n);
            report.row(job.name + (" " + std::to_string(n)), "us", now, 10 * before, "report:linear",
                       bench::Better::Lower);
            before = now;
        }
    }
}
