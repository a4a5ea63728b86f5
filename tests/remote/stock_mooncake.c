// The real library as upstream builds it, with no setup_with_tenant. While STOCK_GET_CODE is set, every
// key of a get gives that code, for the codes that a real cluster cannot be made to give.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

// No function has more than eight arguments, and all of them are integers or pointers.
#define ARGUMENTS \
    intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f, intptr_t g, intptr_t h

static intptr_t forward(const char *name, ARGUMENTS) {
    intptr_t (*real)(ARGUMENTS);
    *(void **)&real = dlsym(dlopen(getenv("MOONCAKE_LIBRARY"), RTLD_NOW), name);
    return real(a, b, c, d, e, f, g, h);
}

#define FORWARD(name) \
    intptr_t mooncake_store_##name(ARGUMENTS) { return forward(__func__, a, b, c, d, e, f, g, h); }

FORWARD(create)
FORWARD(destroy)
FORWARD(setup)
FORWARD(register_buffer)
FORWARD(unregister_buffer)
FORWARD(batch_is_exist)
FORWARD(batch_put_from)
FORWARD(remove)
FORWARD(remove_by_regex)

intptr_t mooncake_store_batch_get_into(ARGUMENTS) {
    const char *code = getenv("STOCK_GET_CODE");
    if (!code) return forward(__func__, a, b, c, d, e, f, g, h);
    for (intptr_t key = 0; key < e; key++) ((int64_t *)f)[key] = atoi(code);
    return 0;
}
