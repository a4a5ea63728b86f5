// What the manual's C snippets take from the reader's own program.
#include <kvloft/kvloft.h>
#include <stdbool.h>

extern kvloft_cache *cache;
extern const uint32_t *tokens;
extern const char *tenant;
extern size_t n_tokens, tenant_size;

void check(kvloft_status status);
bool import_block(size_t block, const void *data, size_t size);
void prefill_from(size_t first_token);
