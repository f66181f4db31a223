/* With -DLIBRARY, a shared library. Otherwise a program that loads it by a relative name. */
#include "guest.h"
#include <dlfcn.h>

#ifdef LIBRARY
__thread int calls = 100;

int triple(int number) {
    calls++;
    return 3 * number;
}
#else
int main(void) {
    void *library = dlopen("./link.so", RTLD_NOW);
    CHECK(library != NULL);
    int (*triple)(int) = dlsym(library, "triple");
    int first = triple(14);
    SAY("%d %d", first, triple(5));
    dlclose(library);
}
#endif
