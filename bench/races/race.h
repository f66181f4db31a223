/* What the racy programs share. Each has its window once in a run, and none when built -DFIXED. */
#include "guest.h"

#ifdef FIXED
static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
#define GUARDED(statements) do { pthread_mutex_lock(&guard); statements; pthread_mutex_unlock(&guard); } while (0)
enum { IS_FIXED = 1 };
#else
#define GUARDED(statements) do { statements; } while (0)
enum { IS_FIXED = 0 };
#endif

/* Stands for the unrelated work that keeps two threads apart in real programs. */
static inline void work(int microseconds) { usleep(microseconds); }
