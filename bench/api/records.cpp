// The counters against printing as many numbers, and the flight recorder against a log of text lines.
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "api.hpp"

namespace api {
namespace {

uint64_t count_samples(std::string_view text) {
    uint64_t samples = 0;
    for (size_t at = 0; at < text.size(); at = text.find('\n', at) + 1) samples += text[at] != '#';
    return samples;
}

void time_metrics(Bench &bench, size_t n_models) {
    const auto store = kvloft::Store::connect(bench.memory + "/metrics?size=1MiB");
    for (size_t index = 0; index < n_models; index++) {
        const auto cache =
            kvloft::Cache::open(model().add("model", index), kvloft::CacheOptions().store(store));
        cache.acquire(cache.sequence(random_tokens(300, index)));
    }
    const std::string input = " " + std::to_string(n_models) + " models", printed = kvloft::prometheus_text();
    // The plain side has each line's name and labels ready.
    std::vector<std::pair<std::string, uint64_t>> samples;
    std::istringstream lines(printed);
    for (std::string line; std::getline(lines, line);)
        if (line[0] != '#') samples.emplace_back(line.substr(0, line.rfind(' ') + 1), samples.size());

    const auto text_c = [&] {
        std::vector<uint8_t> text;
        check(kvloft_metrics_text(keep_bytes, &text));
        return count_samples({reinterpret_cast<char *>(text.data()), text.size()});
    };
    const auto text_plain = [&] {
        std::ostringstream text;
        for (const auto &[name, value] : samples) text << name << value << '\n';
        return count_samples(text.str());
    };
    bench.compare("metrics text" + input, {{"C", text_c},
                                           {"C++", [&] { return count_samples(kvloft::prometheus_text()); }},
                                           {"ostream", text_plain}});

    const auto read_c = [&] {
        uint64_t series = 0;
        check(kvloft_metrics_read(
            [](void *count, const kvloft_metric *) { ++*static_cast<uint64_t *>(count); }, &series));
        return series;
    };
    const auto values = kvloft::metrics();
    bench.compare("metrics read" + input, {{"C", read_c},
                                           {"C++", [&] { return kvloft::metrics().size(); }},
                                           {"copy", [&] { return std::vector(values).size(); }}});
}

void time_recorder(Bench &bench, size_t n_marks) {
    const std::string input = " " + std::to_string(n_marks) + " marks";
    const std::string path = bench.disk + "/records.db", log_path = bench.disk + "/records.log";
    const std::string name = "prefill", detail = "request 81723 of tenant 12, slot 3";
    FILE *log = nullptr;
    const auto restart = [&] {
        kvloft::records::stop();
        fs::remove(path);
        kvloft::records::start(path, kvloft::records::Options().full());
    };
    const auto restart_plain = [&] {
        if (log) std::fclose(log);
        require((log = std::fopen(log_path.c_str(), "w")), "cannot open the log");
    };
    const auto marks = [&](auto mark) {
        return [&, mark] {
            for (size_t index = 0; index < n_marks; index++) mark();
            return n_marks;
        };
    };
    const auto mark_c = marks([&] { check(kvloft_records_mark(name.c_str(), detail.c_str(), 0)); });
    const auto mark = marks([&] { kvloft::records::mark(name, detail); });
    const auto mark_plain = marks([&] {
        const long long now = std::chrono::steady_clock::now().time_since_epoch().count();
        std::fprintf(log, "%lld %s %s\n", now, name.c_str(), detail.c_str());
    });
    bench.compare("records mark" + input,
                  {{"C", mark_c, restart}, {"C++", mark, restart}, {"log", mark_plain, restart_plain}});

    const auto write_c = [&] { return mark_c(), check(kvloft_records_flush(0)), n_marks; };
    const auto write = [&] { return mark(), kvloft::records::flush(), n_marks; };
    const auto write_plain = [&] { return mark_plain(), std::fflush(log), fdatasync(fileno(log)), n_marks; };
    bench.compare("records mark+flush" + input,
                  {{"C", write_c, restart}, {"C++", write, restart}, {"log", write_plain, restart_plain}});

    restart(), write(), kvloft::records::stop();
    restart_plain(), write_plain(), std::fclose(log);
    const auto read_c = [&] {
        uint64_t count = 0, skipped;
        const auto add = [](void *sum, const kvloft_record *) { return ++*static_cast<uint64_t *>(sum), 0; };
        return check(kvloft_records_read(path.c_str(), "mark", 0, add, &count, &skipped)), count;
    };
    const auto read = [&] {
        uint64_t count = 0;
        return kvloft::records::read(path, "mark", 0, [&](const kvloft_record &) { count++; }), count;
    };
    const auto read_plain = [&] {
        std::ifstream lines(log_path);
        uint64_t count = 0, time;
        for (std::string rest; std::getline(lines >> time, rest);) count++;
        return count;
    };
    bench.compare("records read" + input, {{"C", read_c}, {"C++", read}, {"log", read_plain}});
}

}  // namespace

void metrics_group(Bench &bench) {
    for (const size_t n_models : {2, 170}) time_metrics(bench, n_models);
}

void records_group(Bench &bench) {
    for (const size_t n_marks : {70, 33'000}) time_recorder(bench, n_marks);
}

}  // namespace api
