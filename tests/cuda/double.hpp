// How a test steers and watches the double of the CUDA driver.
#ifndef DOUBLE_HPP
#define DOUBLE_HPP

#include <atomic>

struct Double {
    // The call that takes this from 1 to 0 fails. Calls that only let go of something are not counted.
    std::atomic<long> calls_until_failure{0};
    // The same for kernels. One that faults ruins every later call, until `has_faulted` is cleared.
    std::atomic<long> kernels_until_fault{0};
    std::atomic<bool> has_faulted{false};
    std::atomic<bool> kernels_are_paused{false};
    // A thread of the engine is capturing a graph in the global mode.
    std::atomic<bool> is_capturing{false};
    // Memory has no context, as that from cuMemMap has none.
    std::atomic<bool> hides_contexts{false};

    std::atomic<long> calls{0}, unfinished_kernels{0}, pinned_bytes{0};
    // Streams, events, modules and references to primary contexts.
    std::atomic<long> objects{0};
};

extern Double the_double;

// How many calls on this thread have waited for a device.
long blocking_calls();

#endif
