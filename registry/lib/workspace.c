/* Workspace is kept between calls, since fresh pages cost more than a small operator does. A graph's holds
 * its activations, which its host would have kept too. */
#include "registry/lib/internal.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { LEAST_BYTES = 64 << 10, HUGE_PAGE = 2 << 20 };

struct workspace {
    _Alignas(64) size_t bytes; /* with this header */
    bool kept;
};

/* Counts `bytes` against the bound on what is kept, if they fit. */
static bool reserve(struct workspaces *workspaces, size_t bytes) {
    if (atomic_fetch_add(&workspaces->kept_bytes, bytes) + bytes <= workspaces->limit) return true;
    workspaces->kept_bytes -= bytes;
    return false;
}

static void discard(struct workspaces *workspaces, struct workspace *workspace) {
    if (workspace && workspace->kept) workspaces->kept_bytes -= workspace->bytes;
    free(workspace);
}

static struct workspace *allocate(struct workspaces *workspaces, size_t needed) {
    /* Doubling spares a growing input most allocations, and pages that stay untouched cost nothing. */
    size_t bytes = needed > HUGE_PAGE / 4 ? HUGE_PAGE : LEAST_BYTES;
    while (bytes < needed) bytes *= 2;
    const bool kept = reserve(workspaces, bytes);
    if (!kept) bytes = needed;
    struct workspace *workspace;
    if (posix_memalign((void **)&workspace, bytes >= HUGE_PAGE ? HUGE_PAGE : 64, bytes) != 0) {
        if (kept) workspaces->kept_bytes -= bytes;
        return NULL;
    }
    if (bytes >= HUGE_PAGE) madvise(workspace, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    *workspace = (struct workspace){bytes, kept};
    return workspace;
}

void *workspace_take(struct workspaces *workspaces, size_t bytes) {
    if (bytes > SIZE_MAX / 4) return NULL;
    bytes += sizeof(struct workspace);
    struct workspace *workspace = NULL;
    for (int i = 0; i < WORKSPACE_SLOTS && !workspace; i++)
        if (workspaces->idle[i]) workspace = atomic_exchange(&workspaces->idle[i], NULL);
    if (!workspace || workspace->bytes < bytes) {
        discard(workspaces, workspace);
        workspace = allocate(workspaces, bytes);
    }
    return workspace ? workspace + 1 : NULL;
}

void workspace_return(struct workspaces *workspaces, void *memory) {
    struct workspace *workspace = (struct workspace *)memory - 1;
    for (int i = 0; i < WORKSPACE_SLOTS && workspace->kept; i++) {
        struct workspace *empty = NULL;
        if (atomic_compare_exchange_strong(&workspaces->idle[i], &empty, workspace)) return;
    }
    discard(workspaces, workspace);
}

void workspaces_free(struct workspaces *workspaces) {
    for (int i = 0; i < WORKSPACE_SLOTS; i++) discard(workspaces, atomic_exchange(&workspaces->idle[i], NULL));
}
