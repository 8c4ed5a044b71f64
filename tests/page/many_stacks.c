// Leaks one block from each of 100,000 stacks. They are random walks through 512 functions, 20 to 59 calls deep,
// so they share less than a real program's do.
#include <stdlib.h>

typedef void step(int depth);
static step *const steps[512];
static void *volatile kept;

#define STEP(id)                                                                                             \
    static void step_##id(int depth) {                                                                       \
        if (depth == 0)                                                                                      \
            kept = malloc(1 + rand() % 1000);                                                                \
        else                                                                                                 \
            steps[rand() % 512](depth - 1);                                                                  \
        kept = (void *)0##id;                                                                                \
    }
#define NAME(id) step_##id,
#define TIMES_8(f, id) f(id##0) f(id##1) f(id##2) f(id##3) f(id##4) f(id##5) f(id##6) f(id##7)
#define TIMES_64(f, id)                                                                                      \
    TIMES_8(f, id##0) TIMES_8(f, id##1) TIMES_8(f, id##2) TIMES_8(f, id##3) TIMES_8(f, id##4)                \
    TIMES_8(f, id##5) TIMES_8(f, id##6) TIMES_8(f, id##7)
#define TIMES_512(f)                                                                                         \
    TIMES_64(f, 0) TIMES_64(f, 1) TIMES_64(f, 2) TIMES_64(f, 3) TIMES_64(f, 4) TIMES_64(f, 5) TIMES_64(f, 6) \
    TIMES_64(f, 7)

TIMES_512(STEP)
static step *const steps[512] = {TIMES_512(NAME)};

int main(void) {
    for (int stack = 0; stack < 100000; stack++)
        steps[rand() % 512](19 + rand() % 40);
}
