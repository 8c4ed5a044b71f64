// A parser loses a node at any depth, so the leak lies in 256 small stacks.
// Label: leak
// Part: held out
#include "service.h"

static void parse(unsigned path, int depth);
static void parse_list(unsigned path, int depth) { parse(path, depth); }
static void parse_map(unsigned path, int depth) { parse(path, depth); }

static void parse(unsigned path, int depth) {
    if (depth == 0) FILLED(3000); // LEAK
    else if (path & 1) parse_list(path >> 1, depth - 1);
    else parse_map(path >> 1, depth - 1);
}

int main(void) {
    for (int request = 0; serving(10); request++) {
        background(request);
        parse(rand(), 8);
    }
}
