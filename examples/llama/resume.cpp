// Continues the prompt on standard input. Run it twice: the second process restores what the first computed.
//
// usage: resume STORE_URL MODEL.gguf [KV_TYPE] <PROMPT
#include <kvloft/llama.hpp>

#include <iostream>
#include <thread>

namespace {

constexpr size_t new_tokens = 24;

void require(bool holds, const std::string &otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
}

std::vector<llama_token> tokenize(const llama_vocab *vocab, const std::string &text) {
    require(llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_NONE, "the model has no tokenizer");
    require(!text.empty(), "there is no prompt on standard input");
    const auto run = [&](llama_token *tokens, size_t room) {
        return llama_tokenize(vocab, text.data(), text.size(), tokens, room, true, true);
    };
    std::vector<llama_token> tokens(-run(nullptr, 0));
    run(tokens.data(), tokens.size());
    return tokens;
}

std::string piece(const llama_vocab *vocab, llama_token token) {
    std::string text(-llama_token_to_piece(vocab, token, nullptr, 0, 0, false), '\0');
    llama_token_to_piece(vocab, token, text.data(), text.size(), 0, false);
    return text;
}

llama_token likeliest(llama_context *ctx, const llama_vocab *vocab) {
    const float *logits = llama_get_logits_ith(ctx, -1);
    return std::max_element(logits, logits + llama_vocab_n_tokens(vocab)) - logits;
}

ggml_type kv_type(const std::string &name) {
    for (ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0})
        if (name == ggml_type_name(type)) return type;
    throw std::runtime_error("the KV type must be f16, bf16, q8_0 or q4_0");
}

void resume(const std::string &url, const std::string &path, ggml_type type, const std::string &text) {
    const llama_model_params model_params = llama_model_default_params();
    const std::unique_ptr<llama_model, decltype(&llama_model_free)> model(
        llama_model_load_from_file(path.c_str(), model_params), llama_model_free);
    require(model != nullptr, "cannot load " + path);
    const llama_vocab *vocab = llama_model_get_vocab(model.get());
    const std::vector<llama_token> prompt = tokenize(vocab, text);

    llama_context_params params = llama_context_default_params();
    params.n_ctx = prompt.size() + new_tokens;
    params.n_ubatch = 256;
    params.n_threads = params.n_threads_batch = std::clamp(std::thread::hardware_concurrency(), 1u, 8u);
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    params.type_k = params.type_v = type;
    params.kv_unified = true;
    params.n_seq_max = 2;  // One for the request, and one for kvloft.
    const std::unique_ptr<llama_context, decltype(&llama_free)> ctx(
        llama_init_from_model(model.get(), params), llama_free);
    require(ctx != nullptr, "cannot make a context");

    const auto store = kvloft::Store::connect(url);
    kvloft::llama::PromptCache cache(store, ctx.get(), {path, model_params, params});

    const int64_t start_us = llama_time_us();
    const size_t restored = cache.restore(0, prompt, kvloft::llama::Adapters::none());
    require(cache.prefill(0) == 0, "cannot decode the prompt");
    std::vector<llama_token> answer = {likeliest(ctx.get(), vocab)};
    const int64_t first_token_us = llama_time_us() - start_us;

    while (answer.size() < new_tokens && !llama_vocab_is_eog(vocab, answer.back())) {
        require(cache.decode(llama_batch_get_one(&answer.back(), 1)) == 0, "cannot decode a token");
        answer.push_back(likeliest(ctx.get(), vocab));
    }

    std::cout << "restored: " << restored << " of " << prompt.size() << " tokens\n";
    std::cout << "time to first token: " << first_token_us / 1000 << " ms\ntokens:";
    for (llama_token token : answer) std::cout << ' ' << token;
    std::cout << "\ntext: ";
    for (llama_token token : answer) std::cout << piece(vocab, token);
    std::cout << '\n';
    if (cache.counters().faults) std::cerr << "resume: warning: " << cache.counters().last_fault << '\n';
}

void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
}

}  // namespace

int main(int argc, char **argv) try {
    require(argc == 3 || argc == 4, "usage: resume STORE_URL MODEL.gguf [KV_TYPE] <PROMPT");
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    resume(argv[1], argv[2], kv_type(argc == 4 ? argv[3] : "f16"),
           {std::istreambuf_iterator<char>(std::cin), {}});
} catch (const std::exception &error) {
    std::cerr << "resume: " << error.what() << '\n';
    return 2;
}
