// kvloft for llama.cpp, compiled against the engine's own llama.h. docs/llama.md is the manual.
//
//   auto store = kvloft::Store::connect("/dev/shm/kv?size=8GiB");
//   kvloft::llama::PromptCache cache(store, ctx, {path, model_params, context_params});
//   cache.restore(seq, prompt, kvloft::llama::Adapters::none(), kvloft::Scope().salt(tenant));
//   cache.prefill(seq);
//   cache.decode(batch);  // in place of llama_decode
#ifndef KVLOFT_LLAMA_HPP
#define KVLOFT_LLAMA_HPP

#include "kvloft.hpp"
#include "llama/adapters.hpp"
#include "llama/prompt_cache.hpp"

#endif  // KVLOFT_LLAMA_HPP
