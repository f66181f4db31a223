/* For a guest that is a list of cases. Each runs in a process of its own, and may die. */
#include "guest.h"
#include <sys/resource.h>

#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define SHARED (MAP_SHARED | MAP_ANONYMOUS)
#define IN_CHILD(...) ({ pid_t child_ = fork(); if (!child_) { __VA_ARGS__; _exit(0); } child_; })

#define CASE(name) do { \
        if (argc > 1 && strcmp(argv[1], #name)) break; \
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); \
        int status = status_of(IN_CHILD(name())); \
        SAY(#name ": status %d", status); \
        CHECK(status != 99); \
    } while (0)

/* The status of a process that reads this byte: its value, or death by a signal. */
static inline int touch(volatile char *byte) { return status_of(IN_CHILD(_exit(*byte))); }

static inline int touch_to_write(volatile char *byte) { return status_of(IN_CHILD(*byte = 1)); }
