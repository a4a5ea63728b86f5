// kvloft's log lines, for a C++ function.
#ifndef KVLOFT_LOG_HPP
#define KVLOFT_LOG_HPP

#include <functional>
#include <string_view>

#include "core.hpp"

namespace kvloft {

// While it lives, `write` gets each line up to `max_level`, on any thread and several at once. If it throws,
// that line is lost. A process has one log, so keep one of these at a time.
class Log {
public:
    using Writer = std::function<void(uint32_t level, std::string_view message)>;

    explicit Log(Writer write, uint32_t max_level = KVLOFT_LOG_WARNING) : write_(std::move(write)) {
        check(kvloft_set_log(pass_on, &write_, max_level));
    }
    Log(const Log &) = delete;
    Log &operator=(const Log &) = delete;
    ~Log() { kvloft_set_log(nullptr, nullptr, 0); }

private:
    static void pass_on(void *write, uint32_t level, const char *message) noexcept {
        try {
            (*static_cast<Writer *>(write))(level, message);
        } catch (...) {
        }
    }

    Writer write_;
};

}  // namespace kvloft

#endif  // KVLOFT_LOG_HPP
