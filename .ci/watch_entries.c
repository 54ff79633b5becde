// Preloaded into an x86-64 process, this reports at its exit which functions were never entered.
//
// WATCHED_FUNCTIONS names a file of lines from `nm`. They describe WATCHED_LIBRARY, or without that
// the program. Each function gets a breakpoint that removes itself, so the code that runs is the
// code that was built, at full speed.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <link.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BREAKPOINT = 0xcc, MOST_FUNCTIONS = 4096 };

static struct function {
    volatile uint8_t *entry;
    uint8_t first_byte;
    char *line;
} functions[MOST_FUNCTIONS];
static int count;

static struct function *find(volatile uint8_t *entry) {
    for (int i = 0; i < count; i++)
        if (functions[i].entry == entry) return &functions[i];
    return NULL;
}

static void resume(int signal, siginfo_t *info, void *context) {
    greg_t *next = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    struct function *function = find((uint8_t *)--*next);
    if (!function) abort();
    *function->entry = function->first_byte;
}

__attribute__((constructor)) static void watch(void) {
    unsetenv("LD_PRELOAD");
    struct link_map *map;
    void *object = dlopen(getenv("WATCHED_LIBRARY"), RTLD_LAZY);
    if (!object || dlinfo(object, RTLD_DI_LINKMAP, &map)) errx(1, "%s", dlerror());
    FILE *list = fopen(getenv("WATCHED_FUNCTIONS"), "r");
    if (!list) err(1, "WATCHED_FUNCTIONS");
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = resume, .sa_flags = SA_SIGINFO}, NULL);

    for (char *line; fscanf(list, " %m[^\n]", &line) == 1;) {
        uintptr_t address = map->l_addr + strtoull(line, NULL, 16);
        uint8_t *entry = (uint8_t *)address, *page = entry - address % getpagesize();
        if (find(entry)) continue;  // The compiler merges functions that are alike.
        if (count == MOST_FUNCTIONS) errx(1, "too many functions to watch");
        if (mprotect(page, 1, PROT_READ | PROT_WRITE | PROT_EXEC)) err(1, "%s", line);
        functions[count++] = (struct function){entry, *entry, line};
        *entry = BREAKPOINT;
    }
    if (count == 0) errx(1, "no functions to watch");
    fclose(list);
}

__attribute__((destructor)) static void report(void) {
    int missed = 0;
    for (int i = 0; i < count; i++) {
        if (*functions[i].entry != BREAKPOINT) continue;
        fprintf(stderr, "never entered: %s\n", functions[i].line);
        missed++;
    }
    if (missed == 0) fprintf(stderr, "entered all %d watched functions\n", count);
}
