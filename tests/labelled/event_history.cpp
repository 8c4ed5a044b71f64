// Every event is appended to a vector that nothing trims. It is destroyed at exit.
// Label: leak
// Part: tuning
#include <array>
#include <vector>

#include "service.h"

int main() {
    std::vector<std::array<char, 512>> history;
    for (int request = 0; serving(12); request++) {
        background(request);
        for (int event = 0; event < 20; event++) history.push_back({}); // LEAK
    }
}
