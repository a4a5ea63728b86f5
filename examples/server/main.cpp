// Six chats of three tenants share a server's four slots. Their tokens are made up, so any model will do.
// Run it twice, or twice at once: the processes share their work through the store.
//
// usage: server STORE_URL MODEL.gguf
#include <cstdio>
#include <random>

#include "server.hpp"

namespace {

using example::Reply;
using example::Server;
using example::Tokens;

constexpr size_t n_turns = 5, system_tokens = 300, question_tokens = 70, reply_tokens = 16;

void add_text(Tokens &to, size_t n_tokens, unsigned seed) {
    for (std::mt19937 random(seed); n_tokens--;) to.push_back(random() % 256);
}

// Every tenant has the same chats, and none may gain from that.
void chat(Server &server, const std::string &tenant, unsigned topic) {
    Tokens history;
    add_text(history, system_tokens, 0);
    for (unsigned turn = 1; turn <= n_turns; turn++) {
        add_text(history, question_tokens, topic * 100 + turn);
        // This client goes away after the first batch, and then asks again.
        if (turn == 3) server.complete(tenant, history, [](const Reply &) { return false; });
        const Reply reply = server.complete(
            tenant, history, [](const Reply &so_far) { return so_far.tokens.size() < reply_tokens; });
        std::printf("%s, chat %u, turn %u: reused %zu of %zu tokens\n", tenant.c_str(), topic, turn,
                    reply.reused, history.size());
        history.insert(history.end(), reply.tokens.begin(), reply.tokens.end());
    }
}

void serve(const std::string &url, const std::string &path) {
    const llama_model_params model_params = llama_model_default_params();
    const std::unique_ptr<llama_model, decltype(&llama_model_free)> model(
        llama_model_load_from_file(path.c_str(), model_params), llama_model_free);
    if (!model) throw std::runtime_error("cannot load " + path);

    llama_context_params params = llama_context_default_params();
    params.n_ctx = Server::n_slots * 1024;
    params.n_ubatch = 256;
    params.n_threads = params.n_threads_batch = std::clamp(std::thread::hardware_concurrency() / 2, 1u, 8u);
    params.kv_unified = true;
    params.n_seq_max = Server::n_slots + 1;  // The last is kvloft's.
    const std::unique_ptr<llama_context, decltype(&llama_free)> ctx(
        llama_init_from_model(model.get(), params), llama_free);
    if (!ctx) throw std::runtime_error("cannot make a context");

    Server server(kvloft::Store::connect(url), ctx.get(), {path, model_params, params});
    std::vector<std::future<void>> clients;
    for (const char *tenant : {"acme", "birch", "cobalt"})
        for (const unsigned topic : {1, 2})
            clients.push_back(std::async(std::launch::async, chat, std::ref(server), tenant, topic));
    for (auto &client : clients) client.get();
}

void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

}  // namespace

int main(int argc, char **argv) try {
    if (argc != 3) throw std::runtime_error("usage: server STORE_URL MODEL.gguf");
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    serve(argv[1], argv[2]);
} catch (const std::exception &error) {
    std::fprintf(stderr, "server: %s\n", error.what());
    return 2;
}
