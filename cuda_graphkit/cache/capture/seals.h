/* The fault handler behind _seals.pyx. It is installed only while a capture has host arrays to watch. */
#pragma once
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#define GK_OPENED_AT_ONCE ((size_t)1 << 20)

typedef struct {
    char *first;
    size_t size;
    const char *contents;
    size_t contents_size;
    volatile int faults;
} Seal;

static Seal *volatile gk_seals;
static volatile size_t gk_seal_count;
static struct sigaction gk_previous_handler;

static size_t gk_at_most(size_t size, size_t limit) { return size < limit ? size : limit; }

static void gk_on_fault(int signal_number, siginfo_t *fault, void *context) {
    for (size_t i = 0; i < gk_seal_count; i++) {
        Seal *seal = &gk_seals[i];
        size_t offset = (size_t)((char *)fault->si_addr - seal->first);
        if (offset >= seal->size) continue;
        offset -= offset % GK_OPENED_AT_ONCE;
        size_t size = gk_at_most(seal->size - offset, GK_OPENED_AT_ONCE);
        /* Pages that need no filling open for reading first, so that a second fault shows a write. */
        int is_writable = seal->faults++ || seal->contents;
        if (mprotect(seal->first + offset, size, PROT_READ | (is_writable ? PROT_WRITE : 0)) != 0) break;
        if (seal->contents && offset < seal->contents_size)
            memcpy(seal->first + offset, seal->contents + offset, gk_at_most(seal->contents_size - offset, size));
        return;
    }
    /* Somebody else's. Without a handler of theirs, the instruction faults again and ends the process. */
    if (gk_previous_handler.sa_flags & SA_SIGINFO)
        gk_previous_handler.sa_sigaction(signal_number, fault, context);
    else
        sigaction(SIGSEGV, &gk_previous_handler, NULL);
}

static void gk_unseal(void) {
    struct sigaction current;
    for (size_t i = 0; i < gk_seal_count; i++) mprotect(gk_seals[i].first, gk_seals[i].size, PROT_READ | PROT_WRITE);
    gk_seal_count = 0;
    if (sigaction(SIGSEGV, NULL, &current) == 0 && current.sa_sigaction == gk_on_fault)
        sigaction(SIGSEGV, &gk_previous_handler, NULL);
}

static int gk_seal(Seal *seals, size_t count) {
    struct sigaction ours = {.sa_sigaction = gk_on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    if (sigaction(SIGSEGV, &ours, &gk_previous_handler) != 0) return -1;
    gk_seals = seals, gk_seal_count = count;
    for (size_t i = 0; i < count; i++) {
        if (mprotect(seals[i].first, seals[i].size, PROT_NONE) == 0) continue;
        int cause = errno;
        gk_unseal();
        return errno = cause, -1;
    }
    return 0;
}
