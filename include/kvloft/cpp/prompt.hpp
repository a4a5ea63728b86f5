// A prompt as the index and the filter see it, and its routing hashes.
#ifndef KVLOFT_PROMPT_HPP
#define KVLOFT_PROMPT_HPP

#include <exception>
#include <vector>

#include "core.hpp"

namespace kvloft {

// It points to its tokens or hashes and to its media, and owns none of them.
class Prompt {
public:
    template <class Container, std::enable_if_t<std::is_convertible_v<const Container &, Tokens>, int> = 0>
    Prompt(const Container &container) {
        Tokens tokens = container;
        raw_.tokens = tokens.data();
        raw_.n_tokens = tokens.size();
    }
    static Prompt of_hashes(Span<const uint64_t> hashes) {
        Prompt prompt{Tokens()};
        prompt.raw_.hashes = hashes.data();
        prompt.raw_.n_hashes = hashes.size();
        return prompt;
    }

    Prompt &lora(std::string name) {
        lora_ = std::move(name);
        return *this;
    }
    Prompt &salt(std::string salt) {
        salt_ = std::move(salt);
        return *this;
    }
    Prompt &media(Span<const kvloft_block_media> media) {
        raw_.media = media.data();
        raw_.n_media = media.size();
        return *this;
    }
    Prompt &eagle(bool is_eagle = true) {
        raw_.flags = is_eagle ? KVLOFT_PROMPT_EAGLE : 0;
        return *this;
    }

    std::vector<uint64_t> hashes(uint32_t block_tokens) const { return hash(block_tokens, false); }
    // The keys of a filter.
    std::vector<uint64_t> chain_hashes(uint32_t block_tokens) const { return hash(block_tokens, true); }

    // Valid while this object is.
    kvloft_prompt raw() const {
        auto raw = raw_;
        if (!lora_.empty()) raw.lora = detail::c_text(lora_, "the adapter's name");
        if (!salt_.empty()) raw.salt = detail::c_text(salt_, "the salt");
        return raw;
    }

private:
    std::vector<uint64_t> hash(uint32_t block_tokens, bool chained) const {
        auto prompt = raw();
        std::vector<uint64_t> result(prompt.n_hashes + prompt.n_tokens / std::max(block_tokens, 1u));
        size_t count;
        check(kvloft_routing_hashes(&prompt, block_tokens, chained ? nullptr : result.data(),
                                    chained ? result.data() : nullptr, result.size(), &count));
        result.resize(count);
        return result;
    }

    kvloft_prompt raw_ = detail::sized<kvloft_prompt>();
    std::string lora_, salt_;
};

inline uint64_t media_hash(const std::string &identifier) {
    uint64_t hash;
    check(kvloft_routing_media_hash(detail::c_text(identifier, "the identifier"), &hash));
    return hash;
}

namespace detail {

// Runs a C call that takes a sink, and gives what it delivered.
template <class Call>
std::vector<uint8_t> collect(Call call) {
    struct Result {
        std::vector<uint8_t> bytes;
        std::exception_ptr failure;
    } result;
    kvloft_bytes_fn sink = [](void *user, const uint8_t *bytes, size_t size) {
        auto &into = *static_cast<Result *>(user);
        try {
            into.bytes.assign(bytes, bytes + size);
        } catch (...) {
            into.failure = std::current_exception();
        }
    };
    check(call(sink, &result));
    if (result.failure) std::rethrow_exception(result.failure);
    return std::move(result.bytes);
}

}  // namespace detail
}  // namespace kvloft

#endif  // KVLOFT_PROMPT_HPP
