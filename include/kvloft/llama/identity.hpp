// Whose state a context holds, and whether it can be resumed at all. llama.cpp takes another model's
// state without a word, so this is the only guard.
#ifndef KVLOFT_LLAMA_IDENTITY_HPP
#define KVLOFT_LLAMA_IDENTITY_HPP

#include <llama.h>

#include <cstdlib>
#include <cstring>
#include <set>

#include "../cpp/cache.hpp"

namespace kvloft::llama {

// What the model and the context were made from, which llama.cpp does not give back.
struct Origin {
    // The path given to llama_model_load_from_file. A split model's other files are found from it.
    Origin(std::string path, const llama_model_params &model_params, const llama_context_params &ctx_params)
        : paths{std::move(path)}, model(model_params), context(ctx_params) {}
    // The paths given to llama_model_load_from_splits.
    Origin(std::vector<std::string> splits, const llama_model_params &model_params,
           const llama_context_params &ctx_params)
        : paths(std::move(splits)), model(model_params), context(ctx_params) {}

    std::vector<std::string> paths;
    llama_model_params model;
    llama_context_params context;
};

namespace detail {

inline void require(bool holds, const char *otherwise, kvloft_status status = KVLOFT_ERROR_INVALID) {
    if (!holds) throw Error(status, otherwise);
}

template <class T>
std::string bytes_of(const T &value) {
    return {reinterpret_cast<const char *>(&value), sizeof value};
}

inline Digest digest_of(std::string_view bytes) { return digest(bytes.data(), bytes.size()); }

// A short value from the GGUF, or "".
inline std::string metadata(const llama_model *model, const std::string &key) {
    char value[128] = {};
    llama_model_meta_val_str(model, key.c_str(), value, sizeof value);
    return value;
}

// Overrides end at an empty key.
inline Span<const llama_model_kv_override> overrides(const llama_model_params &params) {
    size_t count = 0;
    while (params.kv_overrides && params.kv_overrides[count].key[0]) count++;
    return {params.kv_overrides, count};
}

inline std::string override_text(const llama_model_kv_override &entry) {
    switch (entry.tag) {
        case LLAMA_KV_OVERRIDE_TYPE_INT:
            return std::to_string(entry.val_i64);
        case LLAMA_KV_OVERRIDE_TYPE_FLOAT:
            return bytes_of(entry.val_f64);
        case LLAMA_KV_OVERRIDE_TYPE_BOOL:
            return entry.val_bool ? "true" : "false";
        default:
            return {entry.val_str, std::find(entry.val_str, std::end(entry.val_str), '\0')};
    }
}

// One of the architecture's keys, or "". llama.cpp's metadata calls do not show overrides.
inline std::string hyperparameter(const llama_model *model, const Origin &origin, const char *name) {
    const auto key = metadata(model, "general.architecture") + "." + name;
    for (const auto &entry : overrides(origin.model))
        if (key == entry.key) return override_text(entry);
    return metadata(model, key);
}

// Only newer headers have a context type. The default one is 0.
template <class Params>
auto context_type(const Params &params, int) -> decltype(static_cast<int>(params.ctx_type)) {
    return params.ctx_type;
}
template <class Params>
int context_type(const Params &, long) {
    return 0;
}

inline void require_resumable(const llama_context *ctx, const Origin &origin) {
    const auto refuse = [](bool applies, const char *what) {
        if (!applies) return;
        throw Error(KVLOFT_ERROR_UNSUPPORTED, std::string("kvloft cannot resume ") + what);
    };
    const llama_model *model = llama_get_model(ctx);
    refuse(llama_model_is_diffusion(model), "a diffusion model");
    refuse(llama_model_has_encoder(model) || !llama_get_memory(ctx), "an encoder model");
    refuse(origin.context.attention_type == LLAMA_ATTENTION_TYPE_UNSPECIFIED
               ? hyperparameter(model, origin, "attention.causal") == "false"
               : origin.context.attention_type != LLAMA_ATTENTION_TYPE_CAUSAL,
           "a non-causal context");
    refuse(context_type(origin.context, 0) != 0, "a draft (MTP) context, whose input is more than tokens");
}

// llama.cpp aborts on a ranged copy between separate streams, so a wrong kv_unified must not pass.
inline void require_own_params(const llama_context *ctx, const llama_context_params &params) {
    const uint32_t n_seq_max = llama_n_seq_max(ctx);
    require(std::max(params.n_seq_max, 1u) == n_seq_max, "the context was made with another n_seq_max");
    require(n_seq_max == 1 || params.kv_unified == (llama_n_ctx_seq(ctx) == llama_n_ctx(ctx)),
            "the context was made with another kv_unified");
}

inline std::vector<std::string> every_split(const llama_model *model, const std::vector<std::string> &paths) {
    const int count = std::max(std::atoi(metadata(model, "split.count").c_str()), 1);
    if (paths.size() == static_cast<size_t>(count)) return paths;
    std::string prefix(paths.size() == 1 ? paths[0].size() + 1 : 0, '\0');
    if (prefix.empty() || !llama_split_prefix(prefix.data(), prefix.size(), paths[0].c_str(), 0, count))
        throw Error(KVLOFT_ERROR_INVALID, "the model is in " + std::to_string(count) +
                                              " file(s): give them all, or the first by its standard name");
    std::vector<std::string> splits;
    for (int index = 0; index < count; index++) {
        std::string path(paths[0].size() + 16, '\0');
        llama_split_path(path.data(), path.size(), prefix.c_str(), index, count);
        splits.emplace_back(path.c_str());
    }
    return splits;
}

// Each library is found by a string that it returns, since a function's address may lie in the program.
inline Digest digest_binaries(const Store &store) {
    std::vector<const char *> literals = {llama_flash_attn_type_name(LLAMA_FLASH_ATTN_TYPE_ENABLED),
                                          ggml_type_name(GGML_TYPE_F32)};
    for (size_t index = 0; index < ggml_backend_reg_count(); index++) {
        const char *name = ggml_backend_reg_name(ggml_backend_reg_get(index));
        // A remote server's name is built at run time. Its library is also registered as plain "RPC".
        if (std::strncmp(name, "RPC[", 4) != 0) literals.push_back(name);
    }
    std::set<std::string> binaries;
    for (const char *literal : literals) binaries.insert(bytes_of(store.digest_loaded_binary(literal)));
    std::string all;
    for (const auto &binary : binaries) all += binary;
    return digest_of(all);
}

inline void add_model(Identity &identity, const Store &store, const llama_model *model,
                      const Origin &origin) {
    std::string weights, overridden;
    for (const auto &path : every_split(model, origin.paths)) weights += bytes_of(store.digest_file(path));
    for (const auto &entry : overrides(origin.model)) {
        const auto value = override_text(entry);
        overridden += std::string(entry.key) + '\0' + std::to_string(entry.tag) + ':' +
                      std::to_string(value.size()) + ':' + value;
    }
    identity.add("weights", digest_of(weights)).add("kv_overrides", digest_of(overridden));
}

// LongRoPE picks its factors by the context's size, not by a token's position.
inline bool uses_long_rope(const llama_context *ctx, const Origin &origin) {
    const llama_model *model = llama_get_model(ctx);
    const auto original = hyperparameter(model, origin, "rope.scaling.original_context_length");
    const long long limit = original.empty() ? llama_model_n_ctx_train(model) : std::atoll(original.c_str());
    return llama_n_ctx_seq(ctx) > limit;
}

inline void add_context(Identity &identity, const llama_context *ctx, const Origin &origin) {
    const llama_context_params &params = origin.context;
    // Quantised keys and values are stored rotated, unless this variable says otherwise.
    const char *unrotated = std::getenv("LLAMA_ATTN_ROT_DISABLE");
    identity.add("type_k", params.type_k)
        .add("type_v", params.type_v)
        .add("unrotated", unrotated && std::atoi(unrotated) != 0)
        .add("flash_attn_type", params.flash_attn_type)
        .add("kv_unified", params.kv_unified)
        .add("streams", params.kv_unified ? 1 : llama_n_seq_max(ctx))
        .add("swa_full", params.swa_full)
        .add("rope_scaling_type", params.rope_scaling_type)
        .add("rope_freq_base", params.rope_freq_base)
        .add("rope_freq_scale", params.rope_freq_scale)
        .add("yarn_ext_factor", params.yarn_ext_factor)
        .add("yarn_attn_factor", params.yarn_attn_factor)
        .add("yarn_beta_fast", params.yarn_beta_fast)
        .add("yarn_beta_slow", params.yarn_beta_slow)
        .add("yarn_orig_ctx", params.yarn_orig_ctx)
        .add("long_rope", uses_long_rope(ctx, origin));
}

inline Identity identity_of(const Store &store, const llama_context *ctx, const Origin &origin) {
    Identity identity;
    identity.add("engine", "llama.cpp").add("binaries", digest_binaries(store));
    add_model(identity, store, llama_get_model(ctx), origin);
    add_context(identity, ctx, origin);
    return identity;
}

}  // namespace detail
}  // namespace kvloft::llama

#endif  // KVLOFT_LLAMA_IDENTITY_HPP
