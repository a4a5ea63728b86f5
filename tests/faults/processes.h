// Workers to kill. Their starter must be a subreaper.
#ifndef PROCESSES_H
#define PROCESSES_H

#include "harness.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>

// Gives the worker's id in this namespace. In a namespace of its own, every worker has id 1.
static inline pid_t start(void (*work)(uint64_t), uint64_t seed, bool own_namespace) {
    int ends[2];
    pid_t worker;
    CHECK(pipe(ends) == 0);
    const pid_t starter = fork();
    if (starter == 0) {
        CHECK(!own_namespace || unshare(CLONE_NEWPID) == 0);
        if ((worker = fork()) == 0) work(seed);
        _exit(write(ends[1], &worker, sizeof worker) != sizeof worker);
    }
    expect_success(starter);
    CHECK(read(ends[0], &worker, sizeof worker) == sizeof worker && close(ends[0]) == 0 &&
          close(ends[1]) == 0);
    return worker;
}

static inline void kill_worker(pid_t worker) {
    int status;
    CHECK(kill(worker, SIGKILL) == 0 && waitpid(worker, &status, 0) == worker);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

// Stops a store's only writer at a moment when the table's first word shows that it holds the lock.
static inline void freeze_with_the_lock(pid_t writer, const char *directory, const char *store) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s/kvloft.table", directory, store);
    const int table = open(path, O_RDONLY);
    for (uint32_t lock = 0; !lock;) {
        CHECK(kill(writer, SIGCONT) == 0 && usleep(500) == 0 && kill(writer, SIGSTOP) == 0);
        CHECK(waitpid(writer, NULL, WUNTRACED) == writer &&
              pread(table, &lock, sizeof lock, 0) == sizeof lock);
    }
    close(table);
}

#endif
