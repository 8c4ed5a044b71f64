/* A server with one slow leak, among a cache that fills once and a log that is flushed now and then.
   Usage: noisy_server [SECONDS] */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PER_SECOND = 200, CACHE_SLOTS = 256, LOG_ENTRIES = 250 };

static char *cache[CACHE_SLOTS];
static char *log_entries[LOG_ENTRIES];

__attribute__((noinline)) char *load_template(int request) {
    char **slot = &cache[request % CACHE_SLOTS];
    if (!*slot) *slot = memset(malloc(100000), 1, 100000);
    return *slot;
}

__attribute__((noinline)) void append_log(int request) {
    int next = request % LOG_ENTRIES;
    for (int entry = 0; next == 0 && entry < LOG_ENTRIES; entry++) free(log_entries[entry]);
    log_entries[next] = memset(malloc(30000), 1, 30000);
}

__attribute__((noinline)) char *parse_headers(void) {
    return memset(malloc(2000), 1, 2000);
}

__attribute__((noinline)) int handle_request(int request) {
    char *template = load_template(request);
    append_log(request);
    char *headers = parse_headers();
    if (request % 10 == 0) return -1; /* The leak: a request that is refused keeps its headers. */
    int status = template[0] + headers[0];
    free(headers);
    return status;
}

int main(int argc, char **argv) {
    int requests = PER_SECOND * (argc > 1 ? atoi(argv[1]) : 60), refused = 0;
    for (int request = 0; request < requests; request++) {
        refused += handle_request(request) < 0;
        usleep(1000000 / PER_SECOND);
    }
    return refused > requests / 2;
}
