/* Loads ./plugin.so, and then ./next.so under that same name. With -DLIBRARY=N, it is such a library. */
#include "guest.h"
#include <dlfcn.h>

#ifdef LIBRARY
__thread int own = LIBRARY;

int before(void) {
    __asm__ volatile(".skip %c0, 0x90" ::"i"(LIBRARY));
    return 0;
}

int count(void) {
    return ++own;
}
#else
int main(void) {
    for (int round = 0; round < 2; round++) {
        void *library = dlopen("./plugin.so", RTLD_NOW);
        CHECK(library != NULL);
        int (*count)(void) = dlsym(library, "count");
        count();
        count();
        dlclose(library);
        rename("next.so", "plugin.so");
    }
}
#endif
