/* A 32-bit program that maps and touches a page, with no C library. */
static long call(long number, long first) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(first) : "memory");
    return number;
}

void _start(void) {
    enum { EXIT = 1, OLD_MMAP = 90 };
    long arguments[] = {0, 1 << 20, 3, 0x22, -1, 0};
    char *pages = (char *)call(OLD_MMAP, (long)arguments);
    for (int at = 0; at < 1 << 20; at += 4096) pages[at] = 1;
    call(EXIT, 0);
}
