// What every wrapper needs: errors, ownership, spans and operations.
#ifndef KVLOFT_CORE_HPP
#define KVLOFT_CORE_HPP

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "../kvloft.h"

inline bool operator==(const kvloft_digest &a, const kvloft_digest &b) noexcept {
    return std::equal(std::begin(a.bytes), std::end(a.bytes), b.bytes);
}
inline bool operator!=(const kvloft_digest &a, const kvloft_digest &b) noexcept { return !(a == b); }

namespace kvloft {

class Error : public std::runtime_error {
public:
    Error(kvloft_status status, const std::string &message) : std::runtime_error(message), status_(status) {}
    kvloft_status status() const noexcept { return status_; }

private:
    kvloft_status status_;
};

inline void check(kvloft_status status) {
    if (status != KVLOFT_OK) throw Error(status, kvloft_last_error());
}

// The default is the store's own. One that is given is at least a millisecond.
class Timeout {
public:
    Timeout() = default;
    template <class Rep, class Period>
    Timeout(std::chrono::duration<Rep, Period> duration)
        : ms_(static_cast<uint32_t>(std::clamp(std::chrono::duration<double, std::milli>(duration).count(),
                                               1.0, double{UINT32_MAX}))) {}
    uint32_t ms() const noexcept { return ms_; }

private:
    uint32_t ms_ = 0;
};

// A view of any contiguous container, or of a pointer and a count.
template <class T>
class Span {
public:
    Span() = default;
    Span(T *data, size_t size) : data_(data), size_(size) {}
    template <class Container,
              class Element = std::remove_pointer_t<decltype(std::data(std::declval<Container &>()))>,
              class = std::enable_if_t<std::is_convertible_v<Element (*)[], T (*)[]>>>
    Span(Container &&container) : data_(std::data(container)), size_(std::size(container)) {}

    T *data() const noexcept { return data_; }
    size_t size() const noexcept { return size_; }
    bool empty() const noexcept { return size_ == 0; }
    T *begin() const noexcept { return data_; }
    T *end() const noexcept { return data_ + size_; }
    T &operator[](size_t index) const noexcept { return data_[index]; }

private:
    T *data_ = nullptr;
    size_t size_ = 0;
};

// Token ids, signed as llama.cpp has them or unsigned.
class Tokens : public Span<const uint32_t> {
public:
    using Span::Span;
    Tokens(const int32_t *data, size_t size) : Span(reinterpret_cast<const uint32_t *>(data), size) {}
    template <class Container,
              std::enable_if_t<std::is_convertible_v<const Container &, Span<const int32_t>>, int> = 0>
    Tokens(const Container &tokens) : Tokens(std::data(tokens), std::size(tokens)) {}
};

namespace detail {

template <auto End>
struct Ender {
    template <class T>
    void operator()(T *handle) const noexcept {
        End(handle);
    }
};

// A handle that the C function `End` frees.
template <class T, auto End>
using Owned = std::unique_ptr<T, Ender<End>>;

// A growable C struct, zeroed and with its size set.
template <class T>
T sized() noexcept {
    T value{};
    value.struct_size = sizeof value;
    return value;
}

// C would stop at the NUL, and so act on other text than the caller gave.
inline const char *c_text(const std::string &text, const char *what) {
    if (text.find('\0') != std::string::npos)
        throw Error(KVLOFT_ERROR_INVALID, std::string(what) + " holds a NUL");
    return text.c_str();
}

// Asks a listing call for its count, and then for its values.
template <class T, class Handle, class... Arguments, class Call>
std::vector<T> listed(Call call, const Handle *handle, Arguments... arguments) {
    size_t count;
    check(call(handle, arguments..., nullptr, 0, &count));
    std::vector<T> values(count);
    check(call(handle, arguments..., values.data(), count, &count));
    return values;
}

inline void retire(kvloft_op *op) noexcept {
    auto state = sized<kvloft_op_state>();
    kvloft_op_cancel(op);
    while (kvloft_op_wait(op, UINT32_MAX, &state) == KVLOFT_OK && !state.retired) {
    }
    kvloft_op_free(op);
}

}  // namespace detail

// Work in flight. Destroying it cancels the work and waits until it has retired.
class Operation {
public:
    explicit Operation(kvloft_op *op) noexcept : op_(op) {}

    kvloft_op_state poll() const { return state_after(0); }
    // Until it has retired or `timeout` has passed. The work's own status is in the state.
    kvloft_op_state wait_for(Timeout timeout) const { return state_after(timeout.ms()); }
    // Until it has retired. Throws if the work failed.
    void wait() const {
        auto state = poll();
        while (!state.retired) state = state_after(UINT32_MAX);
        check(state.status);
    }
    // Until it is done, which its timeout bounds. It may not have retired.
    kvloft_op_state wait_done() const {
        auto state = detail::sized<kvloft_op_state>();
        while (!state.done) check(kvloft_op_wait_done(get(), UINT32_MAX, &state));
        return state;
    }
    void cancel() const { check(kvloft_op_cancel(get())); }
    kvloft_op *get() const noexcept { return op_.get(); }

private:
    kvloft_op_state state_after(uint32_t wait_ms) const {
        auto state = detail::sized<kvloft_op_state>();
        check(kvloft_op_wait(get(), wait_ms, &state));
        return state;
    }

    detail::Owned<kvloft_op, detail::retire> op_;
};

using Digest = kvloft_digest;

inline Digest digest(const void *data, size_t size) {
    Digest result;
    check(kvloft_digest_bytes(data, size, &result));
    return result;
}

}  // namespace kvloft

#endif  // KVLOFT_CORE_HPP
