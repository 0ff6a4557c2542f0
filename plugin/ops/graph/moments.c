/* Means, variances and sums. Tiles that ignore the number of workers each keep f64 sums of x and x^2, which are then
 * added in the tiles' order. Where a convolution writes x its own tiles do that, and x is not read again. */
#include "plugin/ops/graph/schedule.h"
#include "plugin/tile/copy.h"

#include <math.h>
#include <string.h>

enum { TILE_CELLS = 1 << 16, MOST_KEPT = 256 /* results of a tile */, BLOCK_FLOATS = 4096 };

/* ---- In a convolution's epilogue ---- */

struct tile_record {
    int64_t sample, samples, channel, channels;
    double totals[]; /* for each sample, the channels' sums and then their squares' */
};

static struct tile_record *record_of(const struct tile_sums *sums, int64_t tile) {
    return (struct tile_record *)(sums->buffer->data + tile * sums->tile_bytes);
}

bool sums_over_pixels(const struct node *moments) {
    return moments->ndim > 2 && moments->is.moments.axes == (1 << moments->ndim) - (1 << DIM_D);
}

void tile_sums_schedule(struct schedule *s, struct node *image, int64_t tiles) {
    enum { SMALL_BYTES = 1 << 16 };
    const int64_t bytes =
        (int64_t)sizeof(struct tile_record) + 2 * image->shape[DIM_N] * image->shape[DIM_C] * (int64_t)sizeof(double);
    if (bytes > (node_elements(image) * (int64_t)sizeof(float) + SMALL_BYTES) / tiles) return;
    struct tile_sums *sums = NEW(s->g, struct tile_sums, 1);
    if (sums) *sums = (struct tile_sums){tiles, bytes, step_scratch(s, tiles * bytes)};
    image->sums = sums;
}

void tile_sums_clear(const struct tile_sums *sums) {
    for (int64_t tile = 0; tile < sums->tiles; tile++) record_of(sums, tile)->samples = 0;
}

void tile_sums_add(const struct tile_sums *sums, int64_t tile, const struct box *box, const struct stage *stage) {
    struct tile_record *record = record_of(sums, tile);
    const int64_t channels = box->count[DIM_C];
    *record = (struct tile_record){box->start[DIM_N], box->count[DIM_N], box->start[DIM_C], channels};
    memset(record->totals, 0, record->samples * 2 * channels * sizeof(double));
    struct box sample = *box;
    sample.count[DIM_N] = 1;
    const int64_t pitch = stage_pixel_stride(stage, &sample), pixels = box_pixels(&sample);
    const int64_t rows = pitch ? pixels : box->count[DIM_W];
    for (int64_t n = 0; n < record->samples; n++) {
        double *totals = record->totals + n * 2 * channels;
        for (int64_t line = 0; line * rows < pixels; line++) {
            const struct block x = {stage_line(stage, &sample, line) + n * stage->stride[DIM_N],
                                    pitch ? pitch : stage->stride[DIM_W]};
            chain_kernels()->sum_columns(x, rows, channels, totals, totals + channels);
        }
    }
}

static void gather_tiles(const struct tile_sums *sums, int64_t channels, double *totals, double *squares) {
    for (int64_t tile = 0; tile < sums->tiles; tile++) {
        const struct tile_record *record = record_of(sums, tile);
        for (int64_t n = 0; n < record->samples; n++) {
            const double *from = record->totals + n * 2 * record->channels;
            const int64_t at = (record->sample + n) * channels + record->channel;
            for (int64_t c = 0; c < record->channels; c++) {
                totals[at + c] += from[c];
                squares[at + c] += from[record->channels + c];
            }
        }
    }
}

/* ---- In a pass of their own ---- */

/* Axes of x, densest first, merged where they can be. */
struct axes {
    int count;
    int64_t cells;
    struct {
        int64_t size, stride, result_stride;
    } at[TENON_MAX_RANK];
};

struct moments {
    const struct node *node;
    struct axes kept, summed;
    bool kept_densest;
    int64_t run, runs;     /* a tile takes `run` cells along the first kept axis, */
    int64_t part, parts;   /* and `part` of the summed cells */
    struct buffer *totals; /* for each part, each result's sum and then each one's sum of squares */
};

static void split_axes(struct moments *m, const struct view *x) {
    const struct view result = view_dense(NULL, DTYPE_F32, m->node->ndim, m->node->shape);
    int order[TENON_MAX_RANK];
    order_axes(x, order);
    m->kept = m->summed = (struct axes){.cells = 1, .at = {{1, 0, 0}}};
    for (int i = 0; i < x->ndim; i++) {
        const int d = order[i];
        const bool summed = m->node->is.moments.axes >> d & 1;
        struct axes *axes = summed ? &m->summed : &m->kept;
        const int64_t size = x->shape[d], result_stride = summed ? 0 : result.stride[d];
        if (size == 1) continue;
        if (!summed && m->summed.count == 0) m->kept_densest = true;
        axes->cells *= size;
        const int last = axes->count - 1;
        if (last >= 0 && x->stride[d] == axes->at[last].stride * axes->at[last].size &&
            result_stride == axes->at[last].result_stride * axes->at[last].size) {
            axes->at[last].size *= size;
            continue;
        }
        axes->at[last + 1].size = size;
        axes->at[last + 1].stride = x->stride[d];
        axes->at[axes->count++].result_stride = result_stride;
    }
}

/* Adds `count` cells along the first summed axis to the totals of `kept` results. */
static void sum_run(const struct moments *m, struct view x, int64_t kept, int64_t count, double *sums,
                    double *squares) {
    const struct chain_kernels *kernels = chain_kernels();
    const int across = m->kept_densest; /* the dimension of the block that is kept */
    x.ndim = 2;
    x.shape[across] = kept, x.stride[across] = m->kept.at[0].stride;
    x.shape[!across] = count, x.stride[!across] = m->summed.at[0].stride;
    _Alignas(64) float stack[BLOCK_FLOATS];
    const bool in_place = x.dtype == DTYPE_F32 && x.stride[1] == 1;
    const int64_t most = in_place ? count : BLOCK_FLOATS / kept;
    for (int64_t done = 0; done < count; done += most) {
        struct view from = x;
        from.data += done * x.stride[!across] * x.item;
        from.shape[!across] = min64(most, count - done);
        const struct view block = in_place ? from : view_dense(stack, DTYPE_F32, 2, from.shape);
        if (!in_place) copy_view(&block, &from);
        (across ? kernels->sum_columns : kernels->sum_rows)((struct block){(float *)block.data, block.stride[0]},
                                                            block.shape[0], block.shape[1], sums, squares);
    }
}

static void sum_tile(void *job, int64_t tile, void *scratch) {
    const struct moments *m = job;
    const struct view *x = &m->node->operands[0]->view;
    int64_t first, kept, cell, cells;
    (void)scratch;
    take_part(&tile, m->kept.at[0].size, m->run, &first, &kept);
    take_part(&tile, m->summed.cells, m->part, &cell, &cells);
    int64_t start = first * m->kept.at[0].stride, result = first * m->kept.at[0].result_stride;
    for (int a = 1; a < m->kept.count; tile /= m->kept.at[a++].size) {
        start += tile % m->kept.at[a].size * m->kept.at[a].stride;
        result += tile % m->kept.at[a].size * m->kept.at[a].result_stride;
    }
    double *totals = (double *)m->totals->data + cell / m->part * 2 * m->kept.cells + result;
    double sums[MOST_KEPT] = {0}, squares[MOST_KEPT] = {0};
    for (int64_t count; cells > 0; cell += count, cells -= count) {
        struct view run = *x;
        int64_t offset = start;
        for (int64_t a = 0, rest = cell; a < m->summed.count; rest /= m->summed.at[a++].size)
            offset += rest % m->summed.at[a].size * m->summed.at[a].stride;
        run.data += offset * x->item;
        count = min64(cells, m->summed.at[0].size - cell % m->summed.at[0].size);
        sum_run(m, run, kept, count, sums, squares);
    }
    for (int64_t i = 0; i < kept; i++) {
        totals[i * m->kept.at[0].result_stride] = sums[i];
        totals[i * m->kept.at[0].result_stride + m->kept.cells] = squares[i];
    }
}

/* ---- The step ---- */

static void write_results(const struct moments *m, const double *sums, const double *squares) {
    const struct node *node = m->node;
    const int64_t group = node->is.moments.group;
    const double count = (double)(m->summed.cells * group), freedom = fmax(count - node->is.moments.correction, 0);
    for (int64_t first = 0; first < m->kept.cells; first += group) {
        double sum = 0, square = 0;
        for (int64_t i = first; i < first + group; i++) {
            sum += sums[i];
            square += squares[i];
        }
        const double mean = sum / count, deviation = square - sum * mean;
        const double values[MAX_RESULTS] = {
            [RESULT_MEAN] = mean, [RESULT_VARIANCE] = (deviation < 0 ? 0 : deviation) / freedom, [RESULT_SUM] = sum};
        for (int r = 0; r < MAX_RESULTS; r++)
            for (int64_t i = first; node->results[r] && node->results[r]->uses && i < first + group; i++)
                ((float *)node->results[r]->view.data)[i] = (float)values[r];
    }
}

static bool run_moments(struct call *call, struct step *step) {
    struct moments *m = step->work;
    const struct node *x = m->node->operands[0];
    double *totals = (double *)m->totals->data;
    const int64_t results = m->kept.cells;
    if (m->parts == 0) memset(totals, 0, 2 * results * sizeof(double));
    else call_parallel(call, m->runs * m->parts, sum_tile, m);
    if (x->sums && sums_over_pixels(m->node)) gather_tiles(x->sums, x->shape[DIM_C], totals, totals + results);
    for (int64_t part = 1; part < m->parts; part++)
        for (int64_t i = 0; i < 2 * results; i++) totals[i] += totals[part * 2 * results + i];
    write_results(m, totals, totals + results);
    return true;
}

void schedule_moments(struct schedule *s, struct node *node) {
    struct step *step = step_add(s, "moments", node, sizeof(struct moments), run_moments);
    if (!step) return;
    struct moments *m = step->work;
    const struct node *x = node->operands[0];
    m->node = node;
    split_axes(m, &x->view);
    if (x->sums && sums_over_pixels(node)) {
        step->name = "moments from tiles";
        x->sums->buffer->last = step->number;
    } else if (node_elements(x) > 0) {
        m->run = min64(m->kept.at[0].size,
                       m->kept_densest ? MOST_KEPT : clamp64(TILE_CELLS / m->summed.cells, 1, MOST_KEPT));
        m->runs = ceil_div(m->kept.at[0].size, m->run) * (m->kept.cells / m->kept.at[0].size);
        m->part = TILE_CELLS / m->run;
        m->parts = ceil_div(m->summed.cells, m->part);
        step->workers = workers_for_bytes(node_elements(x) * x->view.item);
        step_reads(s, x);
    }
    m->totals = step_scratch(s, max64(m->parts, 1) * 2 * m->kept.cells * (int64_t)sizeof(double));
    for (int r = 0; r < MAX_RESULTS; r++) {
        struct node *result = node->results[r];
        if (!result || !result->uses) continue;
        result->view = view_dense(NULL, DTYPE_F32, result->ndim, result->shape);
        step_writes_buffer(s, result);
    }
}
