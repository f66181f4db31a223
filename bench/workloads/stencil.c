/* An OpenMP program with a 128 MB heap, whose threads meet at a barrier after each short step. */
#include <stdio.h>
#include <stdlib.h>

enum { CELLS = 16 << 20, STRIP = 256 << 10, STEPS = 4000 };

int main(void) {
    double *cells = malloc(CELLS * sizeof *cells), sum = 0;
    if (!cells)
        return 1;
    for (int cell = 0; cell < CELLS; cell++)
        cells[cell] = cell % 7;
    for (int step = 0; step < STEPS; step++) {
        double *strip = cells + (long)step * STRIP % CELLS;
#pragma omp parallel for reduction(+ : sum) num_threads(2)
        for (int cell = 0; cell < STRIP; cell++)
            sum += strip[cell] = strip[cell] / 2 + step;
    }
    printf("%.6g\n", sum);
    free(cells);
}
