// Each round sorts a larger input than the last, and frees it.
// Label: healthy
// Part: tuning
#include <algorithm>
#include <vector>

#include "service.h"

int main() {
    for (int round = 1; elapsed() < 10; round++) {
        std::vector<char> input(round * 1000000, 'i');
        std::sort(input.begin(), input.begin() + 1000);
        usleep(200000);
        input = {};
        input.shrink_to_fit();
        usleep(50000);
    }
}
