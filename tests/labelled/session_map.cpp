// Sessions are never evicted, in a server that was running before the trace.
// Label: leak
// Part: tuning
// Trace: attach
#include <map>
#include <string>

#include "service.h"

int main() {
    std::map<int, std::string> sessions;
    for (int request = 0; serving(13); request++) {
        background(request);
        sessions[request] = std::string(3000 + rand() % 3000, 's'); // LEAK
    }
}
