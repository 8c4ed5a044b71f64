// A connection and its handler own each other, beside a queue that is larger and bounded.
// Label: leak
// Part: held out
// Trace: --fast
#include <deque>
#include <memory>
#include <string>

#include "service.h"

struct Connection {
    char buffer[4096];
    std::shared_ptr<Connection> handler;
};

int main() {
    std::deque<std::string> recent;
    for (int request = 0; serving(10); request++) {
        background(request);
        recent.emplace_back(50000, 'r');
        if (recent.size() > 500) recent.pop_front();
        auto connection = std::make_shared<Connection>(); // LEAK
        connection->handler = connection;
    }
}
