/* mapper shared|private PATH: keeps "file" mapped until PATH can be opened. */
#include "guest.h"

int main(int argc, char **argv) {
    char *text = map(PAGE, strcmp(argv[1], "shared") ? MAP_PRIVATE : MAP_SHARED, open("file", O_RDWR));
    SAY("mapped %.5s", text);
    CHECK(open(argv[2], O_RDONLY) >= 0);
}
