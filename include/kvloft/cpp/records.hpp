// The counters and the flight recorder, which belong to the whole process.
#ifndef KVLOFT_RECORDS_HPP
#define KVLOFT_RECORDS_HPP

#include <exception>
#include <map>

#include "prompt.hpp"

namespace kvloft {
namespace detail {

// Runs a C call whose callback takes an `Item`. If `visit` throws, it gets no more, and this throws.
template <class Item, class Result, class Visit, class Call>
void visit_each(Visit &visit, Call call) {
    struct State {
        Visit &visit;
        std::exception_ptr failure;
    } state{visit, nullptr};
    const auto each = [](void *user, const Item *item) -> Result {
        auto &to = *static_cast<State *>(user);
        try {
            if (!to.failure) to.visit(*item);
        } catch (...) {
            to.failure = std::current_exception();
        }
        return static_cast<Result>(to.failure != nullptr);
    };
    check(call(+each, &state));
    if (state.failure) std::rethrow_exception(state.failure);
}

}  // namespace detail

struct Metric {
    std::string name;
    std::map<std::string, std::string> labels;
    // A KVLOFT_METRIC_*.
    uint32_t kind;
    uint64_t value;
    double sum_seconds;
    std::vector<kvloft_bucket> buckets;
};

inline std::vector<Metric> metrics() {
    std::vector<Metric> all;
    auto add = [&](const kvloft_metric &it) {
        all.push_back(
            {it.name, {}, it.kind, it.value, it.sum_seconds, {it.buckets, it.buckets + it.n_buckets}});
        for (const auto &label : Span(it.labels, it.n_labels)) all.back().labels[label.name] = label.value;
    };
    detail::visit_each<kvloft_metric, void>(add, kvloft_metrics_read);
    return all;
}

// For a /metrics endpoint, with the content type "text/plain; version=0.0.4".
inline std::string prometheus_text() {
    const auto bytes = detail::collect(kvloft_metrics_text);
    return {bytes.begin(), bytes.end()};
}

namespace records {

class Options {
public:
    Options &full(bool is_full = true) {
        return raw_.level = is_full ? KVLOFT_RECORDS_FULL : KVLOFT_RECORDS_BASIC, *this;
    }
    Options &label(const std::string &label) { return label_ = detail::c_text(label, "the label"), *this; }
    Options &max_bytes(uint64_t bytes) { return raw_.max_bytes = bytes, *this; }

    // This points into the options.
    kvloft_records_options raw() const noexcept {
        auto options = raw_;
        options.label = label_.c_str();
        return options;
    }

private:
    kvloft_records_options raw_ = detail::sized<kvloft_records_options>();
    std::string label_;
};

inline void start(const std::string &path, const Options &options = {}) {
    const auto raw = options.raw();
    check(kvloft_records_start(detail::c_text(path, "the path"), &raw));
}
inline void flush(Timeout timeout = {}) { check(kvloft_records_flush(timeout.ms())); }
inline void stop(Timeout timeout = {}) { check(kvloft_records_stop(timeout.ms())); }

inline void mark(const std::string &name, const std::string &text = {}) {
    check(kvloft_records_mark(detail::c_text(name, "the name"), detail::c_text(text, "the text"), 0));
}

// Records its own lifetime as a span.
class Timed {
public:
    explicit Timed(const std::string &name, const std::string &text = {})
        : name_(detail::c_text(name, "the name")), text_(detail::c_text(text, "the text")) {
        // The destructor could not say so.
        if (name_.empty()) throw Error(KVLOFT_ERROR_INVALID, "the name is empty");
        if (std::max(name_.size(), text_.size()) > KVLOFT_RECORDS_MAX_TEXT)
            throw Error(KVLOFT_ERROR_LIMIT, "the name or the text is too long");
    }
    Timed(const Timed &) = delete;
    Timed &operator=(const Timed &) = delete;
    ~Timed() {
        const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - start_;
        kvloft_records_mark(name_.c_str(), text_.c_str(), std::max<uint64_t>(time.count(), 1));
    }

private:
    std::string name_, text_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Calls `visit(const kvloft_session &)` for each, oldest first. Gives how many rows did not decode.
template <class Visit>
uint64_t sessions(const std::string &path, Visit visit) {
    uint64_t skipped;
    detail::visit_each<kvloft_session, int32_t>(visit, [&](kvloft_session_fn each, void *user) {
        return kvloft_records_sessions(detail::c_text(path, "the path"), each, user, &skipped);
    });
    return skipped;
}

// The same for `visit(const kvloft_record &)`. An empty kind is every kind, and 0 every session.
template <class Visit>
uint64_t read(const std::string &path, const std::string &kind, uint64_t session, Visit visit) {
    uint64_t skipped;
    const char *only = kind.empty() ? nullptr : detail::c_text(kind, "the kind");
    detail::visit_each<kvloft_record, int32_t>(visit, [&](kvloft_record_fn each, void *user) {
        return kvloft_records_read(detail::c_text(path, "the path"), only, session, each, user, &skipped);
    });
    return skipped;
}

// Gives how many sessions went.
inline uint64_t prune(const std::string &path, uint64_t keep) {
    uint64_t pruned;
    check(kvloft_records_prune(detail::c_text(path, "the path"), keep, &pruned));
    return pruned;
}

}  // namespace records
}  // namespace kvloft

#endif  // KVLOFT_RECORDS_HPP
