// Every job whose size a caller chooses.
#ifndef KVLOFT_SCALING_JOBS_HPP
#define KVLOFT_SCALING_JOBS_HPP

#include <filesystem>

#include "index.hpp"
#include "store.hpp"

namespace scaling {

struct Job {
    const char *name;
    void (*work)(const Trial &);
    size_t usual;
    // Whether what it allocates does not hang on threads or on another process.
    bool is_deterministic = true;
    size_t most = SIZE_MAX;
};

inline const Job jobs[] = {
    {"items put", put_batch, 500},
    {"items read", get_batch, 500},
    {"segments", segments, 2000},
    {"group members", group, 10},
    {"writes behind", writes_behind, 500, false},
    {"operations", operations, 400, false},
    {"borrows", borrows, 500},
    {"puts beside borrows", puts_beside_borrows<true>, 500},
    {"puts refused for borrows", puts_beside_borrows<false>, 500},
    {"objects purged", stats_and_purge, 500},
    {"objects listed", [](const Trial &trial) { run_tool(trial, "ls"); }, 500, false},
    {"objects verified", [](const Trial &trial) { run_tool(trial, "verify"); }, 500, false},
    {"planes", planes, 20},
    {"records", marks, 500, false},
    {"identity fields", identity_fields, 100},
    {"adapters", adapters, 500},
    {"media", media, 500},
    {"stored blocks", stored_blocks, 500, false},
    {"saved pages", saved_pages, 500, false},
    {"resident blocks", resident_blocks, 1000},
    {"hybrid blocks", hybrid_blocks, 500},
    {"decoded tokens", decoded_tokens, 1000},
    {"leases and forks", leases_and_forks, 1000},
    {"tenants", tenants<false>, 500},
    {"classes", tenants<true>, 40},
    {"variants", variants, 1, true, 16},
    {"spaces", [](const Trial &trial) { publish_parts(trial, trial.n, 1); }, 1, true, 16},
    {"shards", [](const Trial &trial) { publish_parts(trial, 1, trial.n); }, 2},
    {"indexed blocks", indexed_blocks, 10000},
    {"workers", workers<false>, 100},
    {"workers of one prompt", workers<true>, 100},
    {"workers dumped", dump, 500},
    {"candidates", candidates, 500},
    {"events", events, 1000},
    {"filtered blocks", filtered_blocks, 10000},
};

inline void run(const Job &job, const Trial &trial) {
    std::filesystem::create_directory(trial.directory);
    job.work(trial);
    std::filesystem::remove_all(trial.directory);
}

}  // namespace scaling

#endif
