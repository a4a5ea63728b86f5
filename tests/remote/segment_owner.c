// Keeps a store open until it is killed. With a Mooncake URL that has `segment`, it lends the cluster memory.
#include "harness.h"

int main(int argc, char **argv) {
    CHECK(argc == 2);
    connect_to_argument(argv[1]);
    for (;;) pause();
}
