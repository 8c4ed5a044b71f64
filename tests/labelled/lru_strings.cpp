// A cache that evicts its oldest entries, in a server that was running before the trace.
// Label: healthy
// Part: tuning
// Trace: attach
#include <list>
#include <string>

#include "service.h"

int main() {
    std::list<std::string> entries;
    for (int request = 0; serving(13); request++) {
        background(request);
        entries.emplace_front(20000 + rand() % 20000, 'e');
        if (entries.size() > 900) entries.pop_back();
    }
}
