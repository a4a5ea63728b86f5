// A string of bytes drives good and bad calls on a store, a cache and an index. No call may panic, no read
// may give a wrong byte, and at the end no page, lease, pin, room or descriptor may be lost.
#pragma once

#include "../../tests/faults/aftermath.h"
#include "cache.hpp"
#include "index.hpp"

namespace calls {

// Makes its stores in `directory`, and gives the count of hits.
inline int32_t run(Input in, const std::string &directory) {
    const int descriptors = open_descriptors();
    const std::string tiers[] = {directory + "/fast?size=256KiB", directory + "/slow?size=256KiB&objects=64"};
    const size_t n_tiers = in.below(4) ? 1 : 2;
    const std::string url = n_tiers == 1 ? tiers[0] : tiers[0] + ";" + tiers[1];
    StoreCalls store(in, url);
    CacheCalls cache(in, url);
    IndexCalls index(in);
    while (!in.is_spent()) {
        const uint32_t part = in.below(16);
        in.begin();
        if (part < 10) cache.step();
        else if (part < 13) store.step();
        else if (part < 15) index.step();
        else cache.feed(index.handle, {IndexCalls::workers, 0});
    }
    in.spoil_nothing();
    store.end(), cache.end(), index.end();

    // A thread that was still busy lets go of its tier when it ends.
    for (int tries = 0; open_descriptors() > descriptors; usleep(100)) CHECK(++tries < 100000);
    for (size_t tier = 0; tier < n_tiers; tier++) {
        kvloft_store *alone = connect(tiers[tier]);
        nothing_has_leaked(alone);
        OK(kvloft_store_close(alone, 0));
    }
    return in.hits;
}

}  // namespace calls
