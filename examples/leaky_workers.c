/* A small server with three workers. Each handles requests, and forgets to free one kind of session. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WORKERS = 3, REQUESTS = 4000 };

struct session {
    char *user;
    char buffer[4096];
};

__attribute__((noinline)) struct session *open_session(int request) {
    char user[32];
    snprintf(user, sizeof user, "user-%d", request);
    struct session *session = calloc(1, sizeof *session);
    session->user = strdup(user);
    return session;
}

__attribute__((noinline)) void close_session(struct session *session) {
    free(session->user);
    free(session);
}

__attribute__((noinline)) int handle_request(int request, int failure_rate) {
    struct session *session = open_session(request);
    if (request % 10 < failure_rate) return -1; /* The leak. */
    close_session(session);
    return 0;
}

int main(void) {
    for (int worker = 1; worker <= WORKERS; worker++) {
        if (fork() == 0) {
            int failed = 0;
            for (int request = 0; request < REQUESTS; request++) failed += handle_request(request, worker) != 0;
            printf("worker %d: %d of %d requests failed\n", worker, failed, REQUESTS);
            return 0;
        }
    }
    while (wait(NULL) > 0) {
    }
    return 0;
}
