// Stands between a thread and the kernel. It is seccomp, because rustix goes past libc.
#ifndef INTERCEPT_H
#define INTERCEPT_H

#include "harness.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

// Gives PASS to let the call run, or else its result: 0, or a negative errno.
typedef int (*Judge)(const struct seccomp_data *call);
enum { PASS = 1 };

static Judge judge;
static atomic_int listener = -1;

static void *judge_calls(void *unused) {
    while (listener < 0) sched_yield();
    for (;;) {
        struct seccomp_notif asked = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &asked) != 0) continue;
        const int verdict = judge(&asked.data);
        struct seccomp_notif_resp answer = {.id = asked.id};
        if (verdict == PASS) answer.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
        else answer.error = verdict;
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
    return unused;
}

#define LET(name) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

// For the rest of the process, `by` judges the calls of this thread and of the threads that it starts. It
// runs on a thread of its own. It is not asked about the heap, or about calls that have no way to fail.
static inline void intercept(Judge by) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        LET(brk),
        LET(clock_gettime),
        LET(clock_nanosleep),
        LET(close),
        LET(exit),
        LET(exit_group),
        LET(futex),
        LET(geteuid),
        LET(getpid),
        LET(gettid),
        LET(munmap),
        LET(prlimit64),
        LET(rseq),
        LET(rt_sigaction),
        LET(rt_sigprocmask),
        LET(sched_yield),
        LET(set_robust_list),
        LET(uname),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
    };
    const struct sock_fprog program = {COUNT(code), code};
    pthread_t thread;
    judge = by;
    CHECK(pthread_create(&thread, NULL, judge_calls, NULL) == 0 &&
          prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program);
    CHECK(listener >= 0);
}

#endif
