// Keeps memory through the standard library's containers, none of which is inlined at -O0.
#include <map>
#include <string>
#include <vector>

std::vector<std::string> *names = new std::vector<std::string>;
std::map<int, std::vector<int>> *orders = new std::map<int, std::vector<int>>;

void add_name() { names->emplace_back(100, 'x'); }
void add_order(int n) { (*orders)[n].resize(100); }

int main() {
    for (int n = 0; n < 1000; n++) add_name(), add_order(n);
}
