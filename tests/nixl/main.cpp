// Moves strided pages through real NIXL, with no descriptor but kvloft's. The argument is a fresh directory.
#include <fcntl.h>
#include <wrapper.h>

#include <kvloft/kvloft.hpp>

#include "../../c_tests/harness.h"

#define NIXL(call) CHECK((call) == NIXL_CAPI_SUCCESS)

static_assert(KVLOFT_NIXL_DRAM == NIXL_CAPI_MEM_DRAM && KVLOFT_NIXL_VRAM == NIXL_CAPI_MEM_VRAM &&
              KVLOFT_NIXL_FILE == NIXL_CAPI_MEM_FILE);

namespace {

constexpr uint32_t n_pages = 8, n_layers = 4, n_tokens = 4;
constexpr uint64_t token_bytes = 2048, part_bytes = n_tokens * token_bytes,
                   pool_bytes = n_pages * n_layers * 2 * part_bytes;

using Numbers = std::vector<uint32_t>;

// A pool in host memory, as [layer][part][page][token] or as [page][token][layer][part].
struct HostPool {
    std::vector<char> memory = std::vector<char>(pool_bytes);
    bool is_token_major;
    kvloft::Pool pool;

    HostPool(const kvloft::Store &store, bool token_major, uint64_t seed)
        : is_token_major(token_major),
          pool(store, planes(store.register_region(memory.data(), pool_bytes)), n_pages) {
        fill(memory.data(), pool_bytes, seed);
    }

    uint64_t offset(uint64_t page, uint64_t part, uint64_t token) const {
        return token_bytes * (is_token_major ? (page * n_tokens + token) * 2 * n_layers + part
                                             : (part * n_pages + page) * n_tokens + token);
    }
    std::vector<kvloft::Plane> planes(uint64_t region) const {
        std::vector<kvloft::Plane> all;
        for (uint32_t part = 0; part < 2 * n_layers; part++)
            all.push_back({part / 2,
                           {region, offset(0, part, 0)},
                           offset(1, 0, 0),
                           token_bytes,
                           {{n_tokens, offset(0, 0, 1)}}});
        return all;
    }
    std::string blocks(const Numbers &pages) const {
        std::string all;
        for (uint32_t page : pages)
            for (uint64_t at = 0; at < 2 * n_layers * n_tokens; at++)
                all.append(&memory[offset(page, at / n_tokens, at % n_tokens)], token_bytes);
        return all;
    }
};

class Agent {
public:
    Agent(const char *name, const char *backend_name) {
        nixl_capi_agent_config_t config{};
        config.enable_prog_thread = true;
        config.thread_sync = NIXL_CAPI_THREAD_SYNC_STRICT;
        config.num_workers = 1;
        NIXL(nixl_capi_create_configured_agent(name, &config, &agent_));
        nixl_capi_mem_list_t types;
        nixl_capi_params_t parameters;
        nixl_capi_backend_t backend;
        NIXL(nixl_capi_get_plugin_params(agent_, backend_name, &types, &parameters));
        NIXL(nixl_capi_create_backend(agent_, backend_name, parameters, &backend));
    }
    ~Agent() { NIXL(nixl_capi_destroy_agent(agent_)); }

    void register_pool(const kvloft::Pool &pool, uint32_t type) const {
        nixl_capi_reg_dlist_t list;
        NIXL(nixl_capi_create_reg_dlist(static_cast<nixl_capi_mem_type_t>(type), &list));
        for (const auto &region : pool.nixl_regions(type))
            NIXL(nixl_capi_reg_dlist_add_desc(list, region.addr, region.len, region.dev_id, nullptr, 0));
        NIXL(nixl_capi_register_mem(agent_, list, nullptr));
        NIXL(nixl_capi_destroy_reg_dlist(list));
    }

    void meet(const Agent &other) const {
        void *metadata;
        size_t size;
        char *name;
        NIXL(nixl_capi_get_local_md(other.agent_, &metadata, &size));
        NIXL(nixl_capi_load_remote_md(agent_, metadata, size, &name));
    }

    // The local side is always DRAM.
    void transfer(nixl_capi_xfer_op_t operation, const kvloft::Descriptors &local,
                  const kvloft::Descriptors &remote, uint32_t remote_type, const char *remote_agent) const {
        nixl_capi_xfer_req_t request;
        NIXL(nixl_capi_create_xfer_req(agent_, operation, list_of(local, KVLOFT_NIXL_DRAM),
                                       list_of(remote, remote_type), remote_agent, &request, nullptr));
        auto status = nixl_capi_post_xfer_req(agent_, request, nullptr);
        for (const double start = now_ms(); status == NIXL_CAPI_IN_PROG && now_ms() - start < 60000;
             usleep(100))
            status = nixl_capi_get_xfer_status(agent_, request);
        NIXL(status);
        NIXL(nixl_capi_release_xfer_req(agent_, request));
    }

private:
    static nixl_capi_xfer_dlist_t list_of(const kvloft::Descriptors &descriptors, uint32_t type) {
        nixl_capi_xfer_dlist_t list;
        NIXL(nixl_capi_create_xfer_dlist(static_cast<nixl_capi_mem_type_t>(type), &list));
        for (const auto &one : descriptors)
            NIXL(nixl_capi_xfer_dlist_add_desc(list, one.addr, one.len, one.dev_id));
        return list;
    }

    nixl_capi_agent_t agent_;
};

// Writes pages of one pool into `middle`, which is the remote agent's, and reads them into a third layout.
void there_and_back(const kvloft::Store &store, const Agent &agent, const char *remote_agent,
                    const kvloft::Pool &middle, uint32_t middle_type) {
    const Numbers sources{6, 1, 2}, between{0, 7, 3}, targets{4, 5, 0}, others{1, 2, 3, 6, 7};
    const HostPool source(store, false, 1), target(store, true, 2);
    const auto untouched = target.blocks(others);
    agent.register_pool(source.pool, KVLOFT_NIXL_DRAM);
    agent.register_pool(target.pool, KVLOFT_NIXL_DRAM);

    const auto from = source.pool.view(sources);
    auto via = middle.writable_view(between), to = target.pool.writable_view(targets);
    const auto out = kvloft::nixl_pairs(from, KVLOFT_NIXL_DRAM, via, middle_type);
    CHECK(out.first.size() == sources.size() * 2 * n_layers);
    agent.transfer(NIXL_CAPI_XFER_OP_WRITE, out.first, out.second, middle_type, remote_agent);
    const auto back = kvloft::nixl_pairs(via, middle_type, to, KVLOFT_NIXL_DRAM);
    agent.transfer(NIXL_CAPI_XFER_OP_READ, back.second, back.first, middle_type, remote_agent);
    CHECK(target.blocks(targets) == source.blocks(sources) && target.blocks(others) == untouched);
}

kvloft::Pool contiguous(const kvloft::Store &store, uint64_t region) {
    const kvloft_tensor tensor[] = {{region, 0}};
    return kvloft::Pool(store, KVLOFT_ORDER_CONTIGUOUS, tensor, {n_pages, n_layers, 2, part_bytes});
}

}  // namespace

int main(int argc, char **argv) {
    CHECK(argc == 2 && !nixl_capi_is_stub());
    const std::string directory = argv[1];
    const auto store = kvloft::Store::connect(directory + "/store?size=4MiB");

    const int file = open((directory + "/pages").c_str(), O_RDWR | O_CREAT, 0600);
    CHECK(ftruncate(file, 4096 + pool_bytes) == 0);
    const auto filed = contiguous(store, kvloft::register_file(store, file, 4096, pool_bytes));
    const Agent posix("posix", "POSIX");
    posix.register_pool(filed, KVLOFT_NIXL_FILE);
    there_and_back(store, posix, "posix", filed, KVLOFT_NIXL_FILE);

    std::vector<char> memory(pool_bytes);
    const auto remote = contiguous(store, kvloft::register_pinned(store, memory.data(), pool_bytes));
    const Agent owner("owner", "UCX"), initiator("initiator", "UCX");
    owner.register_pool(remote, KVLOFT_NIXL_DRAM);
    initiator.meet(owner);
    // The initiator knows the owner's pool only as its address and shape.
    const auto told = remote.nixl_regions(KVLOFT_NIXL_DRAM).at(0);
    const auto described =
        contiguous(store, kvloft::register_remote(store, KVLOFT_MEMORY_HOST, 0, told.addr, told.len));
    there_and_back(store, initiator, "owner", described, KVLOFT_NIXL_DRAM);

    // NIXL left the same blocks in the file and in the other agent's memory, where kvloft's views find them.
    const Numbers written{7}, spare{1};
    filed.copy_to(written, remote, spare).wait();
    const auto one = remote.view(written), other = remote.view(spare);
    CHECK(std::equal(one.bytes().begin(), one.bytes().end(), other.bytes().begin()));
}
