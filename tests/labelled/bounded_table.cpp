// A table doubles until it has every key that there is, in the first third of the run.
// Label: healthy
// Part: tuning
// Trace: --fast
#include <unordered_map>
#include <vector>

#include "service.h"

int main() {
    std::unordered_map<int, long> counts;
    std::vector<long> order;
    for (int request = 0; serving(11); request++) {
        background(request);
        for (int key = request * 300; key < (request + 1) * 300; key++)
            if (counts[key % 200000]++ == 0) order.push_back(key);
    }
}
