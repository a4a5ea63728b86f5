// usage: llama_tests [PART_OF_NAME]. tests/llama/run sets the environment.
#include "engine.hpp"

#include <spawn.h>

namespace {

// The variables given come first, and so win.
bool passes_in_process(std::vector<std::string> environment) {
    std::vector<char *> variables;
    for (auto &variable : environment) variables.push_back(variable.data());
    for (char **variable = environ; *variable; variable++) variables.push_back(*variable);
    variables.push_back(nullptr);
    char program[] = "/proc/self/exe", *arguments[] = {program, nullptr};
    pid_t child;
    int status;
    CHECK(posix_spawn(&child, program, nullptr, nullptr, arguments, variables.data()) == 0);
    return waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace

extern "C" decltype(llama_decode) __real_llama_decode;
extern "C" int32_t __wrap_llama_decode(llama_context *ctx, llama_batch batch) {
    tokens_decoded += batch.n_tokens;
    return __real_llama_decode(ctx, batch);
}

bool passes_in_second_process(const std::vector<std::string> &environment) {
    auto variables = environment;
    variables.push_back("SECOND_PROCESS=1");
    return passes_in_process(variables);
}

int main(int argc, char **argv) {
    if (const char *name = getenv("TEST")) {
        llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
        llama_backend_init();
        tests.at(name)();
        return 0;
    }
    int passed = 0, failed = 0;
    for (const auto &[name, test] : tests) {
        if (argc > 1 && name.find(argv[1]) == std::string::npos) continue;
        std::filesystem::create_directory(scratch(name));
        const bool passes = passes_in_process({"TEST=" + name, "SCRATCH=" + scratch(name)});
        std::filesystem::remove_all(scratch(name));
        printf("%s %s\n", passes ? "ok    " : "FAILED", name.c_str());
        fflush(stdout);
        (passes ? passed : failed)++;
    }
    return failed > 0 || passed == 0;
}
