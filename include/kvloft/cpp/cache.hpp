// The prefix cache: identities, scopes, sequences and leases.
#ifndef KVLOFT_CACHE_HPP
#define KVLOFT_CACHE_HPP

#include <vector>

#include "store.hpp"

namespace kvloft {

// Named fields that say whose bytes these are. Their order does not matter.
class Identity {
public:
    Identity &add(std::string name, std::string_view value) {
        fields_.emplace_back(std::move(name), value);
        return *this;
    }
    Identity &add(std::string name, const Digest &digest) { return add_bytes(std::move(name), digest); }
    // A number's type does not matter, as long as it stays an integer or stays a fraction.
    template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number> || std::is_enum_v<Number>>>
    Identity &add(std::string name, Number number) {
        using Wide = std::conditional_t<std::is_floating_point_v<Number>, double, int64_t>;
        return add_bytes(std::move(name), static_cast<Wide>(number));
    }

    // These point into the identity.
    std::vector<kvloft_field> fields() const {
        std::vector<kvloft_field> fields;
        for (const auto &[name, value] : fields_)
            fields.push_back({detail::c_text(name, "a field's name"), value.data(), value.size()});
        return fields;
    }

private:
    template <class T>
    Identity &add_bytes(std::string name, const T &value) {
        return add(std::move(name), std::string_view(reinterpret_cast<const char *>(&value), sizeof value));
    }

    std::vector<std::pair<std::string, std::string>> fields_;
};

// What one request adds to the identity.
class Scope {
public:
    Scope &salt(std::string_view salt) { return salt_ = salt, *this; }
    Scope &adapter(const Digest &digest, float scale) { return adapters_.push_back({digest, scale}), *this; }
    Scope &media(const Digest &digest, uint64_t position, uint64_t n_tokens) {
        return media_.push_back({digest, position, n_tokens}), *this;
    }
    // What routers call the adapters. It enters events, and never a key.
    Scope &adapter_name(const std::string &name) {
        return adapter_name_ = detail::c_text(name, "the adapter's name"), *this;
    }

    // Whether they were made alike, but for the adapters' name.
    bool operator==(const Scope &other) const {
        const auto same_adapter = [](const kvloft_adapter &a, const kvloft_adapter &b) {
            return a.digest == b.digest && a.scale == b.scale;
        };
        const auto same_medium = [](const kvloft_media &a, const kvloft_media &b) {
            return a.digest == b.digest && a.position == b.position && a.n_tokens == b.n_tokens;
        };
        return salt_ == other.salt_ &&
               std::equal(adapters_.begin(), adapters_.end(), other.adapters_.begin(), other.adapters_.end(),
                          same_adapter) &&
               std::equal(media_.begin(), media_.end(), other.media_.begin(), other.media_.end(),
                          same_medium);
    }

    // This points into the scope.
    kvloft_scope raw() const noexcept {
        auto scope = detail::sized<kvloft_scope>();
        scope.salt = salt_.data();
        scope.salt_size = salt_.size();
        scope.adapters = adapters_.data();
        scope.n_adapters = adapters_.size();
        scope.media = media_.data();
        scope.n_media = media_.size();
        scope.adapter_name = adapter_name_.c_str();
        return scope;
    }

private:
    std::string salt_, adapter_name_;
    std::vector<kvloft_adapter> adapters_;
    std::vector<kvloft_media> media_;
};

// One kind of state in a model. kvloft_space has the meaning and the default of each setting.
class Space {
public:
    // A KVLOFT_SPACE_*.
    explicit Space(uint32_t kind, uint32_t version = 0) noexcept { raw_.kind = kind, raw_.version = version; }
    Space &checkpoint_interval(uint32_t tokens) { return raw_.checkpoint_interval = tokens, *this; }
    Space &window_tokens(uint32_t tokens) { return raw_.window_tokens = tokens, *this; }
    Space &not_cacheable() { return raw_.flags |= KVLOFT_SPACE_NOT_CACHEABLE, *this; }
    Space &pages(uint32_t n_pages, uint64_t page_bytes = 1) {
        return raw_.n_pages = n_pages, raw_.page_bytes = page_bytes, *this;
    }
    // Give it `pool.handle()`.
    Space &pool(const kvloft_pool *pool) { return raw_.pool = pool, *this; }

    const kvloft_space &raw() const noexcept { return raw_; }

private:
    kvloft_space raw_{};
};

class CacheOptions {
public:
    CacheOptions &block_tokens(uint32_t tokens) { return raw_.block_tokens = tokens, *this; }
    CacheOptions &shards(uint32_t shards) { return raw_.shards = shards, *this; }
    CacheOptions &store(const Store &store) { return raw_.store = store.handle(), *this; }
    CacheOptions &lease_ttl(Timeout ttl) { return raw_.lease_ttl_ms = ttl.ms(), *this; }
    CacheOptions &max_leased_bytes(uint64_t bytes) { return raw_.max_leased_bytes = bytes, *this; }
    // Spaces are numbered in the order of these calls.
    CacheOptions &space(const Space &space) { return spaces_.push_back(space.raw()), *this; }

    // This points into the options.
    kvloft_cache_options raw() const noexcept {
        auto options = raw_;
        options.spaces = spaces_.data();
        options.n_spaces = spaces_.size();
        options.space_stride = sizeof(kvloft_space);
        return options;
    }

private:
    kvloft_cache_options raw_ = detail::sized<kvloft_cache_options>();
    std::vector<kvloft_space> spaces_;
};

class Sequence {
public:
    explicit Sequence(kvloft_sequence *sequence) noexcept : sequence_(sequence) {}

    kvloft_key key(size_t block) const {
        kvloft_key key;
        check(kvloft_sequence_key(handle(), block, &key));
        return key;
    }
    void append(Tokens tokens, Span<const kvloft_media> media = {}) {
        auto request = detail::sized<kvloft_append_request>();
        request.tokens = tokens.data();
        request.n_tokens = tokens.size();
        request.media = media.data();
        request.n_media = media.size();
        check(kvloft_sequence_append(handle(), &request));
    }
    void trim(size_t n_tokens) { check(kvloft_sequence_trim(handle(), n_tokens)); }
    Sequence fork() const {
        kvloft_sequence *fork;
        check(kvloft_sequence_fork(handle(), &fork));
        return Sequence(fork);
    }
    // For each leading block that is resident, its page in the space, or KVLOFT_NO_PAGE.
    std::vector<uint32_t> pages(uint32_t space = 0) const {
        return detail::listed<uint32_t>(kvloft_sequence_pages, handle(), space);
    }

    void begin_step() { advance(KVLOFT_STEP_BEGIN, 0, 0); }
    // `kind` is KVLOFT_STEP_PREFILL or _DECODE, and `flags` has KVLOFT_STEP_CAPTURED and _TAINTED.
    void advance(uint32_t kind, size_t first_token, size_t n_tokens, uint32_t flags = 0) {
        const kvloft_step step{sizeof step, kind, first_token, n_tokens, flags};
        check(kvloft_sequence_advance(handle(), &step));
    }
    kvloft_space_state state(uint32_t space = 0) const {
        auto state = detail::sized<kvloft_space_state>();
        check(kvloft_sequence_state(handle(), space, &state));
        return state;
    }
    kvloft_sequence *handle() const noexcept { return sequence_.get(); }

private:
    detail::Owned<kvloft_sequence, kvloft_sequence_free> sequence_;
};

// A pinned match. False if nothing was found.
class Lease {
public:
    Lease(std::shared_ptr<kvloft_cache> cache, const kvloft_match_result &match) noexcept
        : cache_(std::move(cache)), match_(match) {}
    Lease(Lease &&other) noexcept
        : cache_(std::move(other.cache_)), match_(std::exchange(other.match_, {})) {}
    Lease &operator=(Lease other) noexcept {
        std::swap(cache_, other.cache_);
        std::swap(match_, other.match_);
        return *this;
    }
    ~Lease() {
        if (match_.lease) kvloft_lease_release(cache_.get(), match_.lease);
    }

    explicit operator bool() const noexcept { return match_.lease != 0; }
    size_t tokens() const noexcept { return match_.n_tokens; }
    size_t parts() const noexcept { return match_.n_parts; }
    kvloft_parts parts_of(uint32_t space) const {
        auto parts = detail::sized<kvloft_parts>();
        check(kvloft_lease_parts(cache_.get(), match_.lease, space, &parts));
        return parts;
    }
    const kvloft_match_result &match() const noexcept { return match_; }

    // False if the part is damaged: resume before it.
    Borrow borrow(size_t part, Timeout timeout = {}) const {
        kvloft_borrow *borrow;
        check(kvloft_lease_borrow(cache_.get(), match_.lease, part, timeout.ms(), &borrow));
        return Borrow(borrow);
    }
    void reject(size_t part) const { check(kvloft_lease_reject(cache_.get(), match_.lease, part)); }

    void renew(Timeout ttl = {}) const { check(kvloft_lease_renew(cache_.get(), match_.lease, ttl.ms())); }
    // Ends the lease. The sequence goes on from its state, and holds its resident pages.
    void consume(Sequence &sequence) {
        check(kvloft_lease_consume(cache_.get(), match_.lease, sequence.handle()));
        match_.lease = 0;
    }

private:
    std::shared_ptr<kvloft_cache> cache_;
    kvloft_match_result match_;
};

// Which of a block's objects is meant.
struct Address {
    uint32_t space = 0;
    uint32_t shard = 0;
};

struct PublishOptions {
    Address address;
    int32_t priority = 0;
    Timeout timeout;
};

// kvloft_match_request has the meaning of each field.
struct MatchOptions {
    uint32_t shard = 0;
    size_t known_tokens = 0;
    size_t max_tokens = 0;
    Timeout ttl;
    Timeout timeout;
    uint32_t accept = KVLOFT_ACCEPT_CLEAN;
    size_t step_tokens = 0;
};

class Cache {
public:
    static Cache open(const Identity &identity, const CacheOptions &options) {
        return open(identity, options.raw());
    }
    static Cache open(const Identity &identity, const kvloft_cache_options &raw) {
        const auto fields = identity.fields();
        kvloft_cache *cache;
        check(kvloft_cache_open(fields.data(), fields.size(), &raw, &cache));
        return Cache(cache);
    }
    explicit Cache(kvloft_cache *cache) : cache_(cache, kvloft_cache_close) {}
    Cache(Cache &&) = default;
    Cache &operator=(Cache &&) = default;

    IdentityDigest identity() const {
        IdentityDigest identity;
        check(kvloft_cache_identity(handle(), identity.data()));
        return identity;
    }

    Sequence sequence(Tokens tokens, const Scope &scope = {}) const {
        const auto raw = scope.raw();
        kvloft_sequence *sequence;
        check(kvloft_sequence_new(handle(), tokens.data(), tokens.size(), &raw, &sequence));
        return Sequence(sequence);
    }

    kvloft_match_result match(const Sequence &sequence, const MatchOptions &options) const {
        return search(kvloft_cache_match, sequence, options);
    }
    kvloft_match_result match(const Sequence &sequence, Timeout timeout = {}) const {
        return match(sequence, {0, 0, 0, {}, timeout});
    }
    Lease acquire(const Sequence &sequence, const MatchOptions &options) const {
        return Lease(cache_, search(kvloft_cache_acquire, sequence, options));
    }
    Lease acquire(const Sequence &sequence, Timeout timeout = {}, uint32_t shard = 0) const {
        return acquire(sequence, {shard, 0, 0, {}, timeout});
    }

    // Gives a KVLOFT_PUBLISH_*.
    uint32_t publish(const Sequence &sequence, size_t block, const void *data, size_t size,
                     const PublishOptions &options = {}) const {
        auto request = publish_request(sequence, block, options);
        request.data = data;
        request.size = size;
        return publish(request).outcome;
    }
    // False if the block is there already, or there is no room.
    Reservation reserve(const Sequence &sequence, size_t block, size_t size,
                        const PublishOptions &options = {}) const {
        auto request = publish_request(sequence, block, options);
        request.reserve_size = size;
        return Reservation(publish(request).reservation);
    }

    // These keep a medium's encoder output. A lease on one has one part.
    uint32_t publish_media(const Sequence &sequence, const Digest &media, const void *data, size_t size,
                           const PublishOptions &options) const {
        auto request = publish_request(sequence, 0, options);
        request.media = &media;
        request.data = data;
        request.size = size;
        return publish(request).outcome;
    }
    Lease acquire_media(const Sequence &sequence, uint32_t space, const Digest &media,
                        const MatchOptions &options = {}) const {
        return Lease(cache_, search(kvloft_cache_acquire, sequence, options, space, &media));
    }

    // Leases all of a sequence's state. `pages[i]`, of space `page_spaces[i]`, is the cache's meanwhile.
    Lease adopt(const Sequence &sequence, Span<const uint32_t> pages = {},
                Span<const uint32_t> page_spaces = {}, Timeout ttl = {}) const {
        if (pages.size() != page_spaces.size()) throw Error(KVLOFT_ERROR_INVALID, "each page needs a space");
        const kvloft_adopt_request request{sizeof request, ttl.ms(),           sequence.handle(),
                                           pages.data(),   page_spaces.data(), pages.size()};
        auto result = detail::sized<kvloft_match_result>();
        check(kvloft_cache_adopt(handle(), &request, &result));
        return Lease(cache_, result);
    }

    kvloft_evict_result evict(const kvloft_key &key, Timeout timeout = {}) const {
        auto request = detail::sized<kvloft_evict_request>();
        request.timeout_ms = timeout.ms();
        auto result = detail::sized<kvloft_evict_result>();
        request.key = &key;
        check(kvloft_cache_evict(handle(), &request, &result));
        return result;
    }

    kvloft_cache_usage stats() const {
        auto usage = detail::sized<kvloft_cache_usage>();
        check(kvloft_cache_stats(handle(), &usage));
        return usage;
    }

    kvloft_cache *handle() const noexcept { return cache_.get(); }

private:
    static kvloft_publish_request publish_request(const Sequence &sequence, size_t block,
                                                  const PublishOptions &options) {
        auto request = detail::sized<kvloft_publish_request>();
        request.timeout_ms = options.timeout.ms();
        request.space = options.address.space;
        request.shard = options.address.shard;
        request.sequence = sequence.handle();
        request.block = block;
        request.priority = options.priority;
        return request;
    }
    kvloft_publish_result publish(const kvloft_publish_request &request) const {
        auto result = detail::sized<kvloft_publish_result>();
        check(kvloft_cache_publish(handle(), &request, &result, nullptr));
        return result;
    }
    kvloft_match_result search(decltype(&kvloft_cache_match) call, const Sequence &sequence,
                               const MatchOptions &options, uint32_t space = 0,
                               const Digest *media = nullptr) const {
        auto request = detail::sized<kvloft_match_request>();
        auto result = detail::sized<kvloft_match_result>();
        request.sequence = sequence.handle();
        request.shard = options.shard;
        request.known_tokens = options.known_tokens;
        request.max_tokens = options.max_tokens;
        request.accept = options.accept;
        request.step_tokens = options.step_tokens;
        request.space = space;
        request.media = media;
        request.ttl_ms = options.ttl.ms();
        request.timeout_ms = options.timeout.ms();
        check(call(handle(), &request, &result, nullptr));
        return result;
    }

    // Shared with the leases, which may outlive this object.
    std::shared_ptr<kvloft_cache> cache_;
};

}  // namespace kvloft

#endif  // KVLOFT_CACHE_HPP
