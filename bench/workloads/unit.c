/* A source file of ordinary weight: the usual headers, and some loops for the optimizer. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REPORT(name, type)                                                                         \
    void report_##name(type *values, int count) {                                                  \
        for (int gap = count / 2; gap > 0; gap /= 2)                                               \
            for (int i = gap; i < count; i++) {                                                    \
                type value = values[i];                                                            \
                int j = i;                                                                         \
                for (; j >= gap && values[j - gap] > value; j -= gap)                              \
                    values[j] = values[j - gap];                                                   \
                values[j] = value;                                                                 \
            }                                                                                      \
        double squares = 0;                                                                        \
        for (int i = 0; i < count; i++)                                                            \
            squares += (double)values[i] * values[i];                                              \
        printf(#name ": median %g, norm %g\n", (double)values[count / 2], sqrt(squares));          \
    }

REPORT(bytes, unsigned char)
REPORT(chars, char)
REPORT(shorts, short)
REPORT(ints, int)
REPORT(naturals, unsigned)
REPORT(longs, long)
REPORT(sizes, size_t)
REPORT(floats, float)
REPORT(doubles, double)
