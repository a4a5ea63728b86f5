// What the manual's C++ snippets take from the reader's own program. A page's snippets are compiled in the
// namespace that is named after its file, which has what only that page means by a name.
#include <kvloft/llama.hpp>

using Bytes = std::vector<uint8_t>;
using PageList = std::vector<uint32_t>;

extern kvloft::Store store;
extern kvloft::Identity identity;
extern kvloft::ResidentCache cache;
extern kvloft::Sequence sequence;
extern kvloft::Scope scope;
extern kvloft::Pool pool;
extern std::vector<int32_t> tokens, prompt;
extern std::string tenant, path;
extern PageList pages;
extern uint32_t n_pages;
extern size_t page_bytes, size;
extern void *data;

PageList allocate(size_t count);
void release(const PageList &pages);
void use(const void *data, size_t size);

namespace llama_md {
extern kvloft::llama::PromptCache cache;
extern llama_model *model;
extern llama_context *ctx;
extern llama_model_params model_params;
extern llama_context_params context_params;
extern llama_seq_id seq;
extern llama_batch batch;
extern std::string gguf_path;
extern std::vector<float> values;
}  // namespace llama_md

namespace readme_md {
using llama_md::batch, llama_md::context_params, llama_md::ctx, llama_md::gguf_path, llama_md::model_params,
    llama_md::seq;
}

namespace server_md {
using llama_md::batch, llama_md::cache, llama_md::context_params, llama_md::ctx, llama_md::gguf_path,
    llama_md::model, llama_md::model_params, llama_md::seq;
extern kvloft::llama::Adapters adapters;
extern std::vector<llama_seq_id> free_slots, busy_slots;
const std::vector<llama_token> &tokens_of(llama_seq_id seq);
void add_to_batch(llama_seq_id seq, size_t begin, size_t end);
}  // namespace server_md

namespace blobs_md {
extern std::string commit;
extern struct Engine {
    bool import_block(const uint8_t *data, size_t size);
    void prefill(const std::vector<int32_t> &tokens, size_t first);
    size_t block_size(size_t block);
    void export_block(size_t block, uint8_t *data);
} engine;
}  // namespace blobs_md

namespace paged_md {
extern std::vector<void *> layers;
extern uint32_t gpu, n_layers;
extern uint64_t layer_bytes, part_bytes;
extern void *stream;
void run_other_requests();
void run_layer(uint32_t layer);
void recompute_from(size_t block);
void *record_event(void *stream);
}  // namespace paged_md

namespace resident_md {
extern size_t lacking;
PageList prefill(const std::vector<int32_t> &tokens, const PageList &resident);
}  // namespace resident_md

namespace hybrid_md {
extern uint32_t n_slots;
extern uint64_t slot_bytes;
void copy_state_from(uint32_t slot);
void prefill(size_t begin, size_t end);
void publish(uint32_t space, size_t block, const PageList &pages);
PageList new_pages(size_t begin, size_t end);
PageList copy_state_to_a_free_slot();
}  // namespace hybrid_md

namespace routing_md {
extern uint64_t worker_id, sequence, request_id;
extern uint32_t lane;
extern Bytes payload, message;
extern std::vector<kvloft::Candidate> candidates;
void send(uint64_t worker_id, uint32_t rank);
void send(const Bytes &message);
void ask_for_snapshot(uint32_t lane);
void consider(uint32_t lane, uint32_t blocks);
}  // namespace routing_md
