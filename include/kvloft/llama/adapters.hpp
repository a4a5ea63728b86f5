// LoRA adapters and control vectors. llama.cpp does not say which are in force, so one value both keys
// a request's state and is applied to the context.
#ifndef KVLOFT_LLAMA_ADAPTERS_HPP
#define KVLOFT_LLAMA_ADAPTERS_HPP

#include <cmath>

#include "identity.hpp"

namespace kvloft::llama {

// A loaded LoRA file and the digest of its contents. The model owns it.
class Lora {
public:
    // In place of llama_adapter_lora_init.
    static Lora load(const Store &store, llama_model *model, const std::string &path) {
        detail::require(model, "the model is NULL");
        const Digest digest = store.digest_file(path);
        kvloft::detail::Owned<llama_adapter_lora, llama_adapter_lora_free> lora(
            llama_adapter_lora_init(model, path.c_str()));
        if (!lora) throw Error(KVLOFT_ERROR_INVALID, "cannot load " + path + " as a LoRA of this model");
        if (llama_adapter_get_alora_n_invocation_tokens(lora.get()) > 0)
            throw Error(KVLOFT_ERROR_UNSUPPORTED, path + " is an activated LoRA, which starts in mid-prompt");
        if (store.digest_file(path) != digest)
            throw Error(KVLOFT_ERROR_BUSY, path + " changed while it was being loaded");
        return Lora(model, lora.release(), digest);
    }

    const llama_model *model() const noexcept { return model_; }
    llama_adapter_lora *handle() const noexcept { return handle_; }
    const Digest &digest() const noexcept { return digest_; }

private:
    Lora(const llama_model *model, llama_adapter_lora *handle, const Digest &digest)
        : model_(model), handle_(handle), digest_(digest) {}

    const llama_model *model_;
    llama_adapter_lora *handle_;
    Digest digest_;
};

namespace detail {
class AppliedAdapters;
}

// Everything that changes the weights for one request.
class Adapters {
public:
    static Adapters none() { return {}; }

    Adapters &lora(const Lora &lora, float scale = 1) {
        detail::require(std::isfinite(scale), "a LoRA's scale is not finite");
        detail::require(!model_ || model_ == lora.model(), "the LoRAs were loaded for different models");
        detail::require(!std::count(loras_.begin(), loras_.end(), lora.handle()), "a LoRA is given twice");
        if (scale == 0) return *this;
        model_ = lora.model();
        loras_.push_back(lora.handle());
        scales_.push_back(scale);
        digests_.push_back(lora.digest());
        return *this;
    }

    // As llama_set_adapter_cvec: n_embd values for each layer from 1 on, and an inclusive range of layers.
    Adapters &control_vector(Span<const float> values, int32_t first_layer, int32_t last_layer) {
        detail::require(!values.empty(), "the control vector is empty");
        detail::require(!control_, "there is a control vector already; llama.cpp takes one, so add them up");
        const auto layers = std::to_string(first_layer) + " to " + std::to_string(last_layer);
        const auto contents = detail::bytes_of(digest(values.data(), values.size() * sizeof(float)));
        const Digest both = detail::digest_of("control vector, layers " + layers + ": " + contents);
        control_.reset(new Control{{values.begin(), values.end()}, first_layer, last_layer, both});
        return *this;
    }

    bool empty() const noexcept { return loras_.empty() && !control_; }
    bool operator==(const Adapters &other) const {
        return loras_ == other.loras_ && scales_ == other.scales_ && has_control_of(other);
    }

    Scope added_to(Scope scope) const {
        for (size_t index = 0; index < loras_.size(); index++) scope.adapter(digests_[index], scales_[index]);
        if (control_) scope.adapter(control_->digest, 1);
        return scope;
    }

    void require_fit(const llama_model *model) const {
        detail::require(!model_ || model_ == model, "a LoRA was loaded for another model");
        if (!control_) return;
        const size_t n_embd = llama_model_n_embd(model), n_layers = llama_model_n_layer(model);
        detail::require(control_->values.size() % n_embd == 0 && control_->values.size() <= n_embd * n_layers,
                        "the control vector is not n_embd values for each of some of the model's layers");
    }

private:
    friend class detail::AppliedAdapters;

    struct Control {
        std::vector<float> values;
        int32_t first_layer, last_layer;
        Digest digest;
    };

    Adapters() {}

    bool has_control_of(const Adapters &other) const {
        if (!control_ || !other.control_) return control_ == other.control_;
        return control_->digest == other.control_->digest;
    }

    const llama_model *model_ = nullptr;
    std::vector<llama_adapter_lora *> loras_;
    std::vector<float> scales_;
    std::vector<Digest> digests_;
    std::shared_ptr<const Control> control_;
};

namespace detail {

// The adapters in force on a context. It starts with none.
class AppliedAdapters {
public:
    explicit AppliedAdapters(llama_context *ctx) : ctx_(ctx) {
        set_loras();
        set_control(nullptr);
    }

    void apply(const Adapters &adapters) {
        // Equal LoRAs cost nothing, but setting any control vector makes llama.cpp plan its graphs again.
        // The first request pays that, in case the engine's start-up set one.
        if (is_first_ || !applied_.has_control_of(adapters)) set_control(adapters.control_.get());
        is_first_ = false;
        applied_ = adapters;
        set_loras();
    }

private:
    void set_loras() {
        auto &loras = applied_.loras_;
        require(llama_set_adapters_lora(ctx_, loras.data(), loras.size(), applied_.scales_.data()) == 0,
                "llama.cpp refused the LoRAs");
    }

    void set_control(const Adapters::Control *control) {
        const llama_model *model = llama_get_model(ctx_);
        const int32_t n_embd = llama_model_n_embd(model);
        if (!control) return void(llama_set_adapter_cvec(ctx_, nullptr, 0, n_embd, -1, -1));
        // Layers that a short vector leaves out would keep the last vector's values.
        auto values = control->values;
        values.resize(static_cast<size_t>(n_embd) * llama_model_n_layer(model));
        require(llama_set_adapter_cvec(ctx_, values.data(), values.size(), n_embd, control->first_layer,
                                       control->last_layer) == 0,
                "llama.cpp refused the control vector");
    }

    llama_context *ctx_;
    Adapters applied_;
    bool is_first_ = true;
};

}  // namespace detail
}  // namespace kvloft::llama

#endif  // KVLOFT_LLAMA_ADAPTERS_HPP
