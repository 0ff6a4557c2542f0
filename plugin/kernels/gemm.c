#include "plugin/kernels/gemm.h"

#include "plugin/core/arith.h"
#include "plugin/kernels/vec.h"

enum { VECTORS = REGISTERS / 8, PANEL = VECTORS * LANES, MOST_ROWS = 8, DEPTH = 128, LINE = 64 };

enum addressing { STRIDED, INDIRECT_A, INDIRECT_B, ADDRESSINGS };

/* Passes of the register block, each a few rows of A times one panel of B, over `depth` terms. */
struct block {
    int64_t depth, pass, end;
    int64_t row; /* the first of `pass` */
    const float *a, *b, *bias, *row_bias;
    int64_t a_row, a_column, b_row, c_row;
    const int64_t *a_rows, *c_rows, *terms;
    float *c;
    const float *addend;
    float least, most;
    bool accumulate, integer, finishes;
    bool in_runs;   /* as the product's, and the rows of B are dense */
    int span_count; /* in runs: the stretches of the terms that count */
    struct span {
        int first, end;
    } spans[DEPTH / TERM_GROUP / 2];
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

/* Bytes for a pass to prefetch as it goes. */
struct stretch {
    const char *start;
    int64_t bytes;
};

/* A burst of prefetches holds up the loads behind it. So where B needs none, the pass gets up to `room` bytes of a long
 * run to prefetch in their place. */
static __attribute__((noinline)) struct stretch fetch_upcoming(struct block *block, int64_t room) {
    struct stretch stretch = {(const char *)block->b, 0};
    struct upcoming *u = block->upcoming;
    for (int64_t left = u->pace * block->depth / 16; left > 0;) {
        if (u->done[1] >= u->counts[1]) {
            if (!(u = block->upcoming = u->then)) break;
            continue;
        }
        const char *run = u->start + u->done[0] * u->strides[0] + u->done[1] * u->strides[1];
        const int64_t end = min64(u->done_bytes + left, u->run_bytes);
        const int64_t lent = stretch.bytes || end - u->done_bytes < 4 * LINE ? 0 : min64(end - u->done_bytes, room);
        if (lent) stretch = (struct stretch){run + u->done_bytes, lent};
        for (int64_t at = u->done_bytes + lent; at < end; at += LINE) prefetch(run + at);
        left -= end - u->done_bytes + LINE;
        u->done_bytes = end;
        if (end < u->run_bytes) break;
        prefetch(run + end - 1);
        u->done_bytes = 0;
        if (++u->done[0] < u->counts[0]) continue;
        u->done[0] = 0;
        u->done[1]++;
    }
    return stretch;
}

/* The constants of one compiled loop. */
struct variant {
    int rows, vectors;
    enum addressing addressing;
    bool whole; /* All lanes are used, and hold floats. */
    bool in_runs;
};

enum start { FROM_ZERO, FROM_BIAS, FROM_ROW_BIAS, FROM_C };

INLINE void store_rows(const struct block *block, int64_t first, const vec *sums, const enum start start,
                       const struct variant v) {
    const int last = v.whole ? LANES : block->last;
    const bool integer = !v.whole && v.addressing == STRIDED && block->integer;
    const bool finishes = v.addressing == INDIRECT_A && start != FROM_ZERO && block->finishes;
    const vec least = vec_splat(block->least), most = vec_splat(block->most);
    const float *bias = block->bias, *addend = block->addend;
    const int64_t *c_rows = block->c_rows, c_row = block->c_row;
    float *const c = block->c;
    UNROLL
    for (int r = 0; r < v.rows; r++) {
        float *row = c + (v.addressing == INDIRECT_A ? c_rows[first + r] : (first + r) * c_row);
        vec results[VECTORS];
        UNROLL
        for (int j = 0; j < v.vectors; j++) {
            const int n = j < v.vectors - 1 ? LANES : last;
            vec sum = sums[r * v.vectors + j];
            if (integer) sum = (vec) __builtin_convertvector(sum, ivec);
            if (start == FROM_ROW_BIAS) sum += block->row_bias[first + r];
            else if (start != FROM_ZERO)
                sum = vec_add_as(integer, sum, vec_load_n((start == FROM_C ? row : bias) + j * LANES, n));
            results[j] = sum;
        }
        if (finishes) {
            UNROLL
            for (int j = 0; j < v.vectors; j++) {
                if (addend) results[j] += vec_load_n(addend + (row - c) + j * LANES, j < v.vectors - 1 ? LANES : last);
                results[j] = vec_at_most(vec_at_least(results[j], least), most);
            }
        }
        UNROLL
        for (int j = 0; j < v.vectors; j++) vec_store_n(row + j * LANES, results[j], j < v.vectors - 1 ? LANES : last);
    }
}

/* One term: a row of B at `b`, times A's factors at `a` + r * a_row, or in `rows` at `term`. */
INLINE void add_term(vec *sums, const float *b, const float *a, int64_t a_row, const float *const *rows, int64_t term,
                     int last, const struct variant v) {
    vec row[VECTORS];
    UNROLL
    for (int j = 0; j < v.vectors; j++)
        row[j] = j < v.vectors - 1 || v.whole || v.in_runs ? vec_load(b + j * LANES) : vec_load_n(b + j * LANES, last);
    UNROLL
    for (int r = 0; r < v.rows; r++) {
        const vec factor = vec_splat(v.addressing == INDIRECT_A ? rows[r][term] : a[r * a_row]);
        UNROLL
        for (int j = 0; j < v.vectors; j++) add_product(&sums[r * v.vectors + j], factor, row[j]);
    }
}

INLINE void run_pass(struct block *block, int64_t pass, int64_t first, const struct variant v) {
    const int last = v.whole ? LANES : block->last, lines = (int)ceil_div(v.vectors * (int64_t)sizeof(vec), LINE);
    const int apart = lines > 2 ? 1 : TERM_RUN / lines; /* terms between prefetches */
    struct stretch stretch = {0};
    if (block->upcoming)
        stretch = fetch_upcoming(block, v.in_runs && block->ahead.passes == 0 ? block->depth / apart * LINE : 0);
    const int64_t a_row = block->a_row, a_column = block->a_column, b_row = block->b_row, *terms = block->terms;
    const float *a = block->a + first * a_row, *b = block->b, *rows[MOST_ROWS];
    const bool fetches = pass < block->ahead.passes;
    const char *ahead = fetches ? block->ahead.start + pass * block->ahead.per_pass : (const char *)b;
    int64_t step = fetches ? block->ahead.per_term : 0;
    if (stretch.bytes)
        ahead = stretch.start, step = (int32_t)(stretch.bytes + block->depth - 1) / (int32_t)block->depth;
    const int64_t second = block->ahead.second; /* NOLINT(clang-analyzer-deadcode.*): wide panels use it */
    vec sums[MOST_ROWS * VECTORS];
    UNROLL
    for (int i = 0; i < v.rows * v.vectors; i++) sums[i] = vec_splat(0);
    UNROLL
    for (int r = 0; r < v.rows; r++)
        if (v.addressing == INDIRECT_A) rows[r] = opaque(block->a + block->a_rows[first + r]);

    if (v.addressing == INDIRECT_A && block->finishes && block->addend)
        for (int r = 0; r < v.rows; r++)
            for (int line = 0; line < lines; line++)
                prefetch((const char *)(block->addend + block->c_rows[first + r]) + line * LINE);
    for (int span = 0; v.in_runs && span < block->span_count; span++) {
        terms = block->terms + block->spans[span].first, b = block->b + block->spans[span].first * v.vectors * LANES;
        /* Nearly all of a convolution's time goes here, where there is little but loads and products. */
        for (const int64_t *end = block->terms + block->spans[span].end; terms < end;
             terms += TERM_RUN, b += TERM_RUN * v.vectors * LANES) {
            const int64_t term = *terms;
            UNROLL
            for (int i = 0; i < TERM_RUN; i++) {
                if (i % apart == 0)
                    prefetch(ahead), ahead = (const char *)opaque((const float *)(ahead + step * apart));
                add_term(sums, b + i * v.vectors * LANES, NULL, 0, rows, term + i, last, v);
            }
        }
    }
    for (int64_t count = v.in_runs ? 0 : block->depth; count > 0; count--, a += a_column, ahead += step) {
        const int64_t term = v.addressing == STRIDED ? 0 : *terms++;
        add_term(sums, v.addressing == INDIRECT_B ? b + term : b, a, a_row, rows, term, last, v);
        if (v.addressing == INDIRECT_B) continue;
        prefetch(ahead);
        if (lines > 2) prefetch(ahead + second);
        b += b_row;
    }
    /* Otherwise what the stores need is loaded early, and takes the loop's registers. */
    __asm__("" : "+r"(block), "+r"(first));
    if (block->accumulate) store_rows(block, first, sums, FROM_C, v);
    else if (block->bias) store_rows(block, first, sums, FROM_BIAS, v);
    else if (v.addressing != INDIRECT_A && block->row_bias) store_rows(block, first, sums, FROM_ROW_BIAS, v);
    else store_rows(block, first, sums, FROM_ZERO, v);
}

INLINE void run_block(struct block *block, const struct variant v) {
    for (int64_t pass = block->pass, row = block->row; pass < block->end; pass++, row += v.rows)
        run_pass(block, pass, row, v);
}

/* One function for each shape of block, so that each has the registers to itself. */
#define BLOCK(addressing, rows, vectors)                                                  \
    static void addressing##_##rows##x##vectors(struct block *block) {                    \
        if ((vectors) > VECTORS || (rows) > most_rows(vectors)) return;                   \
        if ((addressing) == INDIRECT_A && block->in_runs && block->last == LANES)         \
            run_block(block, (struct variant){rows, vectors, addressing, true, true});    \
        else if ((addressing) == INDIRECT_A && block->in_runs)                            \
            run_block(block, (struct variant){rows, vectors, addressing, false, true});   \
        else if (block->last == LANES && !block->integer)                                 \
            run_block(block, (struct variant){rows, vectors, addressing, true, false});   \
        else run_block(block, (struct variant){rows, vectors, addressing, false, false}); \
    }
#define BLOCK_NAME(addressing, rows, vectors) addressing##_##rows##x##vectors,
/* clang-format off */
#define EACH_HEIGHT(f, a, v) f(a, 1, v) f(a, 2, v) f(a, 3, v) f(a, 4, v) f(a, 5, v) f(a, 6, v) f(a, 7, v) f(a, 8, v)
#define EACH_WIDTH(f, a) EACH_HEIGHT(f, a, 1) EACH_HEIGHT(f, a, 2) EACH_HEIGHT(f, a, 3) EACH_HEIGHT(f, a, 4)
#define EACH_BLOCK(f) EACH_WIDTH(f, STRIDED) EACH_WIDTH(f, INDIRECT_A) EACH_WIDTH(f, INDIRECT_B)
EACH_BLOCK(BLOCK)
typedef void (*block_fn)(struct block *);
static const block_fn blocks[ADDRESSINGS * 4 * MOST_ROWS] = {EACH_BLOCK(BLOCK_NAME)};
/* clang-format on */

/* A section's rows go in passes of two heights, the taller first. */
struct passes {
    int64_t count, taller, least;
};

/* A slab is the part of B that is used against all rows of A at once. */
struct slab {
    int64_t columns, depth;
    int64_t section_count;
    struct passes passes[MAX_SECTIONS];
    int64_t per_term; /* as the block's `ahead`, where no term is skipped */
    const block_fn *heights;
    bool gathers, dense;
};

/* Returns how many there are in all. */
static int64_t cut_passes(const struct product *p, int vectors, struct slab *slab) {
    int64_t all = 0;
    slab->section_count = max64(p->section_count, 1);
    for (int64_t i = 0; i < slab->section_count; i++) {
        const int64_t rows = p->sections ? p->sections[i].rows : p->m,
                      count = vectors == VECTORS ? ceil_div(rows, 6) : ceil_div(rows, MOST_ROWS);
        slab->passes[i] = (struct passes){count, rows % count, rows / count};
        all += count;
    }
    return all;
}

static void shape_slab(const struct product *p, struct slab *slab, struct block *block) {
    const int vectors = (int)ceil_div(slab->columns, LANES);
    const enum addressing addressing = p->a_terms ? INDIRECT_A : p->b_terms ? INDIRECT_B : STRIDED;
    const int64_t passes = cut_passes(p, vectors, slab);
    slab->heights = blocks + (addressing * 4 + vectors - 1) * MOST_ROWS;
    /* Rows of B that lie far apart evict each other, so those that many passes read are gathered first. */
    const bool apart = p->b_terms || (p->b_row > PANEL && (p->b_row > 1024 || p->b_row % 32 != 16));
    slab->gathers = apart && passes >= 4 && slab->depth <= DEPTH;
    if (slab->gathers && p->b_terms) slab->heights = blocks + (vectors - 1) * MOST_ROWS;
    block->depth = slab->depth;
    block->last = (int)slab->columns - (vectors - 1) * LANES;
    block->b_row = slab->gathers ? PANEL : p->b_row;
    slab->dense = block->b_row == vectors * LANES && slab->depth % TERM_RUN == 0;

    /* The first passes share out the lines of the next slab's rows. A packed one is a single run, which all passes
     * share evenly so that memory is never idle. */
    const int64_t lines = ceil_div(slab->columns * (int64_t)sizeof(float), LINE);
    const int64_t each = passes < lines && vectors * sizeof(vec) > 2 * (size_t)LINE ? 2 : 1;
    if (p->b_row <= PANEL) {
        block->ahead.passes = passes > 1 && !p->b_terms && !p->b_in_cache ? passes : 0;
        block->ahead.per_term = ceil_div(p->b_row * (int64_t)sizeof(float), passes);
        block->ahead.per_pass = block->ahead.per_term * slab->depth;
        block->ahead.second = block->ahead.per_term / 2;
    } else {
        block->ahead.passes = lines / each + 1;
        block->ahead.per_term = p->b_row * (int64_t)sizeof(float);
        block->ahead.per_pass = each * LINE;
        block->ahead.second = (each - 1) * LINE;
    }
    slab->per_term = block->ahead.per_term;
    block->span_count = 1, block->spans[0] = (struct span){0, (int)slab->depth};
}

/* The terms that are left prefetch for those that are skipped. */
static void find_spans(const struct product *p, const struct slab *slab, uint64_t idle, struct block *block) {
    int64_t piece = (block->terms - p->a_terms) / TERM_GROUP % p->pieces, busy = 0;
    block->span_count = 0;
    for (int term = 0, end = -1; term < slab->depth;
         term += TERM_GROUP, piece = piece + 1 < p->pieces ? piece + 1 : 0) {
        if (idle >> piece & 1) continue;
        if (term != end) block->spans[block->span_count++].first = term;
        block->spans[block->span_count - 1].end = end = term + TERM_GROUP;
        busy += TERM_GROUP;
    }
    block->ahead.per_term = slab->per_term * slab->depth / max64(busy, 1);
}

INLINE void multiply_slab(const struct product *p, const struct slab *slab, struct block *block) {
    const bool skips = block->in_runs && p->sections && (p->section_count > 1 || p->sections->idle);
    block->end = block->row = 0;
    for (int64_t i = 0; i < slab->section_count; i++) {
        const struct passes *passes = &slab->passes[i];
        if (skips) find_spans(p, slab, p->sections[i].idle, block);
        block->pass = block->end, block->end += passes->taller;
        if (passes->taller) slab->heights[passes->least](block);
        block->row += passes->taller * (passes->least + 1);
        block->pass = block->end, block->end += passes->count - passes->taller;
        slab->heights[passes->least - 1](block);
        block->row += (passes->count - passes->taller) * passes->least;
    }
}

static __attribute__((noinline)) void gather_and_multiply(const struct product *p, const struct slab *slab,
                                                          struct block *block) {
    _Alignas(LINE) float gathered[DEPTH * PANEL];
    for (int64_t l = 0; l < slab->depth; l++) {
        const float *from = block->b + (p->b_terms ? block->terms[l] : l * p->b_row);
        for (int64_t j = 0; j < slab->columns; j += LANES)
            vec_store(gathered + l * PANEL + j, vec_load_n(from + j, lanes_for(slab->columns - j)));
    }
    block->b = gathered;
    multiply_slab(p, slab, block);
    block->b = NULL;
}

static void multiply(const struct product *p) {
    if (p->m <= 0) return;
    const int64_t panel = p->panel ? p->panel : PANEL, depth = p->depth ? p->depth : DEPTH;
    const int64_t panels = p->n <= panel ? p->n > 0 : ceil_div(p->n, panel);
    const int64_t layers = p->k <= depth ? 1 : ceil_div(p->k, depth), *terms = p->a_terms ? p->a_terms : p->b_terms;
    struct block block = {.a_row = p->a_row,
                          .a_column = p->a_column,
                          .c_row = p->c_row,
                          .row_bias = p->row_bias,
                          .least = p->least,
                          .most = p->most,
                          .a_rows = p->a_rows,
                          .c_rows = p->c_rows,
                          .integer = p->integer,
                          .upcoming = p->upcoming};
    struct slab slab;
    slab.columns = slab.depth = 0;
    /* Slabs go in the order of B's memory: down a packed panel, or along the rows of a matrix in place. */
    const bool down = p->b_panel > p->b_row || panels == 1;
    for (int64_t item = 0; item < max64(p->batch, 1); item++) {
        const float *b = p->b + item * p->b_batch;
        for (int64_t outer = 0; outer < (down ? panels : layers); outer++) {
            for (int64_t inner = 0; inner < (down ? layers : panels); inner++) {
                const int64_t j = down ? outer : inner, term = (down ? inner : outer) * depth;
                const int64_t columns = min64(panel, p->n - j * panel), count = min64(depth, p->k - term);
                if (columns != slab.columns || count != slab.depth) {
                    slab.columns = columns, slab.depth = count;
                    shape_slab(p, &slab, &block);
                }
                block.a = p->a + item * p->a_batch + term * p->a_column;
                block.b = b + j * p->b_panel + term * p->b_row;
                block.c = p->c + item * p->c_batch + j * panel;
                block.terms = terms ? terms + term : NULL;
                block.bias = p->bias ? p->bias + j * panel : NULL;
                block.finishes = p->finishes && term + count == p->k;
                block.addend = p->addend ? p->addend + j * panel : NULL;
                block.in_runs = slab.dense && term + count <= p->in_runs;
                block.accumulate = p->accumulate || term > 0;
                const float *next = inner + 1 < panels ? block.b + p->b_panel : b + (term + depth) * p->b_row;
                if (down)
                    next = inner + 1 < layers || outer + 1 == panels ? block.b + count * p->b_row
                                                                     : b + (j + 1) * p->b_panel;
                block.ahead.start = (const char *)next;
                if (slab.gathers) gather_and_multiply(p, &slab, &block);
                else multiply_slab(p, &slab, &block);
            }
        }
    }
}

const struct gemm_kernels KERNEL_TABLE(gemm) = {.lanes = LANES, .panel = PANEL, .multiply = multiply};
