// The tool's commands against coreutils and short Python scripts. Each run is a new process.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <numeric>

#include "api.hpp"

namespace api {
namespace {

using Command = std::vector<std::string>;

// Runs a command that must succeed, and gives how much it printed: in bytes, or in lines.
uint64_t run(Command command, bool counts_lines) {
    std::vector<char *> arguments;
    for (std::string &word : command) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    int ends[2], status;
    pid_t child;
    posix_spawn_file_actions_t actions;
    require(pipe2(ends, O_CLOEXEC) == 0, "cannot make a pipe");
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    require(posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ) == 0,
            "cannot start " + command[0]);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    uint64_t printed = 0;
    char piece[1 << 16];
    for (ssize_t size; (size = read(ends[0], piece, sizeof piece)) > 0;)
        printed += counts_lines ? std::count(piece, piece + size, '\n') : size;
    close(ends[0]);
    require(waitpid(child, &status, 0) == child && status == 0, command[0] + " " + command[1] + " failed");
    return printed;
}

auto succeeds(const Command &command) {
    return [=] { return run(command, false), 1; };
}
auto bytes_of(const Command &command) {
    return [=] { return run(command, false); };
}
auto lines_of(const Command &command) {
    return [=] { return run(command, true); };
}

void time_store_commands(Bench &bench, size_t count, size_t size) {
    const std::string url = bench.memory + "/store?size=160MiB&objects=40000",
                      files = bench.memory + "/files/";
    const std::string source = bench.memory + "/source", &tool = bench.tool;
    const auto store = kvloft::Store::connect(url);
    const Buffer bytes(size);
    write_file(source, bytes.data(), size);

    const auto empty = [&] { store.purge_prefix(""); };
    const auto empty_files = [&] { empty_directory(files); };
    const auto put = succeeds({tool, "put", url, "name", source}),
               copy = succeeds({"cp", source, files + "name"});
    bench.compare("tool put " + size_name(size), {{"CLI", put, empty}, {"coreutils", copy, empty_files}});
    empty(), put(), empty_files(), copy();
    bench.compare("tool get " + size_name(size), {{"CLI", bytes_of({tool, "get", url, "name"})},
                                                  {"coreutils", bytes_of({"cat", files + "name"})}});

    constexpr size_t each = 3'333;
    const std::string input = " " + std::to_string(count) + " x " + size_name(each);
    const auto names = fresh_names(count);
    const Buffer objects(count * each);
    auto items = items_for(names, objects.data(), each);
    const auto fill = [&] { store.put(items); };
    const auto fill_files = [&] {
        for (const auto &item : items) write_file(files + item.name, item.data, each);
    };
    empty(), fill(), empty_files(), fill_files();
    const auto find = [&](const Command &action) {
        Command command{"find", files, "-type", "f"};
        return command.insert(command.end(), action.begin(), action.end()), command;
    };
    bench.compare("tool ls" + input, {{"CLI", lines_of({tool, "ls", url})},
                                      {"coreutils", lines_of(find({"-printf", "%s %f\n"}))}});
    bench.compare("tool stats" + input,
                  {{"CLI", succeeds({tool, "stats", url})}, {"coreutils", succeeds({"du", "-s", files})}});
    bench.compare("tool verify" + input, {{"CLI", succeeds({tool, "verify", url})},
                                          {"coreutils", succeeds(find({"-exec", "cksum", "{}", "+"}))}});
    bench.compare("tool purge" + input, {{"CLI", succeeds({tool, "purge", url}), fill},
                                         {"coreutils", succeeds(find({"-delete"})), fill_files}});
}

template <class Numbers>
void write_line(std::ostream &out, const char *field, const Numbers &numbers) {
    out << "{\"" << field << "\": [";
    for (size_t at = 0; at < numbers.size(); at++) out << (at ? ", " : "") << numbers[at];
    out << "]}\n";
}

// One engine serves some requests, and leaves its events, its trace and its recording.
void time_analysis_commands(Bench &bench, size_t n_requests) {
    constexpr uint32_t block = 24, n_blocks = 37;
    const std::string input = " " + std::to_string(n_requests) + " requests", &tool = bench.tool;
    const std::string base = bench.disk + "/" + std::to_string(n_requests);
    const std::string events = base + ".msgpack", queries = base + ".queries", trace = base + ".trace",
                      records = base + ".db";
    {
        kvloft::records::start(records, kvloft::records::Options().full());
        const kvloft::ResidentCache cache(model(), kvloft::CacheOptions().block_tokens(block),
                                          kvloft::ResidentOptions(n_requests * n_blocks).events());
        std::ofstream event_file(events), query_file(queries), trace_file(trace);
        std::mt19937 random(1);
        for (size_t request = 0; request < n_requests; request++) {
            const Tokens tokens = random_tokens(block * n_blocks + 1, random() % (n_requests / 2));
            auto sequence = cache.sequence(tokens);
            cache.acquire(sequence).consume(sequence);
            std::vector<uint32_t> pages(n_blocks - sequence.pages().size());
            std::iota(pages.begin(), pages.end(), request * n_blocks);
            require(cache.publish_pages(sequence, n_blocks - pages.size(), pages).n_refused == 0,
                    "a publish was refused");
            const auto batch = cache.take_batch();
            event_file.write(reinterpret_cast<const char *>(batch.data()), batch.size());
            write_line(query_file, "tokens", tokens);
            write_line(trace_file, "hash_ids", sequence.pages());
        }
        kvloft::records::stop();
    }
    const auto script = [&](Command command) {
        return command.insert(command.begin(), {"python", bench.plain_script}), command;
    };
    const std::string tokens = std::to_string(block), size = std::to_string(n_requests * n_blocks / 5);
    bench.compare(
        "tool route" + input,
        {{"CLI", lines_of({tool, "route", "--block-tokens", tokens, "--queries", queries, "--json", events})},
         {"python", lines_of(script({"route", tokens, queries, events}))}});
    const Side plain_replay{"python", succeeds(script({"replay", size, trace}))};
    bench.compare("tool replay trace" + input,
                  {{"CLI", succeeds({tool, "replay", trace, "--blocks", size})}, plain_replay});
    bench.compare("tool replay records" + input,
                  {{"CLI", succeeds({tool, "replay", records, "--blocks", size})}, plain_replay});
    // Without a recorder, a replay of the trace is the nearest that tells why requests missed.
    bench.compare("tool records why" + input,
                  {{"CLI", succeeds({tool, "records", "why", records})}, plain_replay});
    bench.compare("tool records show" + input, {{"CLI", succeeds({tool, "records", "show", records})},
                                                {"python", succeeds(script({"show", records}))}});
}

}  // namespace

void tool_group(Bench &bench) {
    time_store_commands(bench, 13, 2'345);
    time_store_commands(bench, 17'000, 70'000'001);
    for (const size_t n_requests : {14, 2'900}) time_analysis_commands(bench, n_requests);
}

}  // namespace api
