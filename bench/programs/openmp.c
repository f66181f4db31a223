/* Parallel loops, whose threads spin at the barriers between them. */
#include <omp.h>
#include <stdio.h>

int main(void) {
    long primes = 0, owners = 0;
    for (int block = 0; block < 20; block++) {
#pragma omp parallel for schedule(dynamic, 100) reduction(+ : primes, owners) num_threads(2)
        for (int n = block * 20000; n < (block + 1) * 20000; n++) {
            int divisor = 2;
            while (divisor * divisor <= n && n % divisor != 0)
                divisor++;
            primes += n >= 2 && divisor * divisor > n;
            owners += omp_get_thread_num();
        }
    }
    printf("%ld primes\n", primes);
    fprintf(stderr, "the second thread took %ld numbers\n", owners);
}
