#include "plugin/kernels/gemm.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec.h"

enum { VECTORS = REGISTERS / 8, PANEL = VECTORS * LANES, MOST_ROWS = 8, DEPTH = 128, LINE = 64 };

/* Passes of the register block, each a few rows of A times one panel of B, over `depth` terms. */
struct block {
    int64_t depth, pass, end;
    const float *a, *b, *bias;
    int64_t a_row, a_column, b_row, c_row;
    float *c;
    bool accumulate, integer;
    int last; /* lanes in the last vector */
    struct upcoming *upcoming;

    /* The first `passes` each prefetch two lines for each term: start + pass * per_pass + term * per_term, and
     * `second` bytes further. */
    struct {
        const char *start;
        int64_t passes, per_pass, per_term, second;
    } ahead;
};

INLINE int most_rows(int vectors) {
    return vectors == VECTORS ? 6 : MOST_ROWS;
}

INLINE void prefetch(const void *address) {
    __builtin_prefetch(address, 0, 2);
}

INLINE void fetch_upcoming(struct block *block) {
    struct upcoming *u = block->upcoming;
    for (int64_t left = u->pace; left > 0;) {
        if (u->done[1] >= u->counts[1]) {
            block->upcoming = u->then;
            return;
        }
        const char *run = u->start + u->done[0] * u->strides[0] + u->done[1] * u->strides[1];
        const int64_t end = min64(u->done_bytes + left, u->run_bytes);
        for (int64_t at = u->done_bytes; at < end; at += LINE) prefetch(run + at);
        left -= end - u->done_bytes + LINE;
        u->done_bytes = end;
        if (end < u->run_bytes) return;
        prefetch(run + end - 1);
        u->done_bytes = 0;
        if (++u->done[0] < u->counts[0]) continue;
        u->done[0] = 0;
        u->done[1]++;
    }
}

INLINE void run_pass(struct block *block, int64_t pass, const float *a, float *c, const int rows, const int vectors,
                     const bool whole) {
    enum { TERMS_PER_FETCH = 16 };
    const int last = whole ? LANES : block->last;
    const int64_t a_row = block->a_row, a_column = block->a_column, b_row = block->b_row;
    const float *b = block->b;
    const bool fetches = pass < block->ahead.passes;
    const char *ahead = fetches ? block->ahead.start + pass * block->ahead.per_pass : (const char *)b;
    const int64_t step = fetches ? block->ahead.per_term : 0;
    const int64_t second = block->ahead.second; /* NOLINT(clang-analyzer-deadcode.*): wide panels use it */
    vec sums[MOST_ROWS * VECTORS];
    UNROLL
    for (int i = 0; i < rows * vectors; i++) sums[i] = vec_splat(0);

    for (int64_t left = block->depth; left > 0;) {
        int64_t terms = left;
        if (block->upcoming) {
            terms = min64(left, TERMS_PER_FETCH);
            fetch_upcoming(block);
        }
        left -= terms;
        for (; terms > 0; terms--, a += a_column, b += b_row, ahead += step) {
            prefetch(ahead);
            if (PANEL * sizeof(float) > LINE) prefetch(ahead + second);
            vec row[VECTORS];
            UNROLL
            for (int v = 0; v < vectors; v++)
                row[v] = v < vectors - 1 || whole ? vec_load(b + v * LANES) : vec_load_n(b + v * LANES, last);
            UNROLL
            for (int r = 0; r < rows; r++) {
                const vec factor = vec_splat(a[r * a_row]);
                UNROLL
                for (int v = 0; v < vectors; v++)
                    sums[r * vectors + v] = vec_fma(factor, row[v], sums[r * vectors + v]);
            }
        }
    }

    const float *start = block->accumulate ? c : block->bias;
    const int64_t c_row = block->c_row, start_row = block->accumulate ? c_row : 0;
    const bool integer = !whole && block->integer;
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            const int n = v < vectors - 1 ? LANES : last;
            vec sum = sums[r * vectors + v];
            if (integer) sum = (vec) __builtin_convertvector(sum, ivec);
            if (start) sum = vec_add_as(integer, sum, vec_load_n(start + r * start_row + v * LANES, n));
            vec_store_n(c + r * c_row + v * LANES, sum, n);
        }
    }
}

INLINE void run_block(struct block *block, const int rows, const int vectors, const bool whole) {
    const float *a = block->a;
    float *c = block->c;
    for (int64_t pass = block->pass; pass < block->end; pass++, a += rows * block->a_row, c += rows * block->c_row)
        run_pass(block, pass, a, c, rows, vectors, whole);
}

/* One function for each shape of block, so that each has the registers to itself. */
#define BLOCK(rows, vectors)                                                                \
    static void block_##rows##x##vectors(struct block *block) {                             \
        if ((vectors) > VECTORS || (rows) > most_rows(vectors)) return;                     \
        if (block->last == LANES && !block->integer) run_block(block, rows, vectors, true); \
        else run_block(block, rows, vectors, false);                                        \
    }
#define BLOCK_NAME(rows, vectors) block_##rows##x##vectors,
#define EACH_HEIGHT(f, vectors) \
    f(1, vectors) f(2, vectors) f(3, vectors) f(4, vectors) f(5, vectors) f(6, vectors) f(7, vectors) f(8, vectors)
#define EACH_BLOCK(f) EACH_HEIGHT(f, 1) EACH_HEIGHT(f, 2) EACH_HEIGHT(f, 3) EACH_HEIGHT(f, 4)
EACH_BLOCK(BLOCK)
static void (*const blocks[])(struct block *) = {EACH_BLOCK(BLOCK_NAME)};

/* The part of B that is used against all rows of A at once. */
struct slab {
    int64_t column, term, columns, depth;
    const float *next;
};

static void multiply_slab(const struct product *p, const float *b, const struct slab *slab, struct block *block) {
    const int vectors = (int)ceil_div(slab->columns, LANES);
    const int64_t passes = vectors == VECTORS ? ceil_div(p->m, 6) : ceil_div(p->m, MOST_ROWS);
    void (*const *const heights)(struct block *) = blocks + (vectors - 1) * MOST_ROWS;
    block->depth = slab->depth;
    block->last = (int)slab->columns - (vectors - 1) * LANES;
    block->b = b;
    block->b_row = p->b_row;
    block->bias = p->bias ? p->bias + slab->column : NULL;
    block->accumulate = p->accumulate || slab->term > 0;

    /* Rows of B that lie far apart evict each other, so those that many passes read are gathered first. */
    _Alignas(LINE) float gathered[DEPTH * PANEL];
    if (p->b_row > PANEL && (p->b_row > 1024 || p->b_row % 32 != 16) && passes >= 4 && slab->depth <= DEPTH) {
        for (int64_t l = 0; l < slab->depth; l++)
            for (int v = 0; v < vectors; v++)
                vec_store(gathered + l * PANEL + v * LANES,
                          vec_load_n(b + l * p->b_row + v * LANES, v < vectors - 1 ? LANES : block->last));
        block->b = gathered;
        block->b_row = PANEL;
    }

    /* The first passes share out the lines of the next slab's rows. A packed one is a single run, which all passes
     * share evenly so that memory is never idle. */
    const int64_t lines = ceil_div(slab->columns * (int64_t)sizeof(float), LINE), each = passes < lines ? 2 : 1;
    const bool packed = p->b_row == slab->columns && lines * LINE == p->b_row * (int64_t)sizeof(float);
    block->ahead.start = (const char *)slab->next;
    if (packed) {
        block->ahead.passes = passes > 1 ? passes : 0;
        block->ahead.per_term = ceil_div(lines * LINE, passes);
        block->ahead.per_pass = block->ahead.per_term * slab->depth;
        block->ahead.second = block->ahead.per_term / 2;
    } else {
        block->ahead.passes = lines / each + 1;
        block->ahead.per_term = p->b_row * (int64_t)sizeof(float);
        block->ahead.per_pass = each * LINE;
        block->ahead.second = (each - 1) * LINE;
    }

    /* The rows go in passes of two heights, the taller first. */
    const int64_t least = p->m / passes, taller = p->m - least * passes;
    block->a = p->a + slab->term * p->a_column;
    block->c = p->c + slab->column;
    block->pass = 0, block->end = taller;
    if (taller) heights[least](block);
    block->a += taller * (least + 1) * p->a_row;
    block->c += taller * (least + 1) * p->c_row;
    block->pass = taller, block->end = passes;
    heights[least - 1](block);
}

static void multiply(const struct product *p) {
    if (p->m <= 0) return;
    const int64_t panel = p->panel ? p->panel : PANEL, depth = p->depth ? p->depth : DEPTH;
    const int64_t panels = ceil_div(p->n, panel), layers = max64(ceil_div(p->k, depth), 1);
    struct block block = {
        .a_row = p->a_row, .a_column = p->a_column, .c_row = p->c_row, .integer = p->integer, .upcoming = p->upcoming};
    /* Slabs go in the order of B's memory: down a packed panel, or along the rows of a matrix in place. */
    const bool down = p->b_panel > p->b_row || panels == 1;
    for (int64_t outer = 0; outer < (down ? panels : layers); outer++) {
        for (int64_t inner = 0; inner < (down ? layers : panels); inner++) {
            const int64_t j = down ? outer : inner, term = (down ? inner : outer) * depth;
            const float *b = p->b + j * p->b_panel + term * p->b_row;
            struct slab slab = {.column = j * panel,
                                .term = term,
                                .columns = min64(panel, p->n - j * panel),
                                .depth = min64(depth, p->k - term)};
            if (down)
                slab.next =
                    inner + 1 < layers || outer + 1 == panels ? b + slab.depth * p->b_row : p->b + (j + 1) * p->b_panel;
            else slab.next = inner + 1 < panels ? b + p->b_panel : p->b + (term + depth) * p->b_row;
            multiply_slab(p, b, &slab, &block);
        }
    }
}

const struct gemm_kernels KERNEL_TABLE(gemm) = {.lanes = LANES, .panel = PANEL, .multiply = multiply};
