#include "plugin/ops/pool/staging.h"

#include "plugin/tile/copy.h"

struct staged stage(struct planes *planes, int item, struct part part, bool along_channels, char **scratch) {
    if (item) *scratch += -(uintptr_t)*scratch & (item - 1);
    const int64_t cell = item * (along_channels ? part.channels : 1), row = cell * part.columns.count;
    const struct staged staged = {.part = part,
                                  .tensor = *planes,
                                  .scratch = {*scratch - part.rows.first * row - part.columns.first * cell,
                                              along_channels ? item : row * part.rows.count,
                                              {part.height * row, row, cell}},
                                  .item = item};
    *planes = staged.scratch;
    *scratch += part.channels * part.rows.count * part.columns.count * item;
    return staged;
}

static void copy_part(const struct part *part, int item, const struct planes *to, const struct planes *from) {
    for (int64_t row = part->rows.first, end = row + part->rows.count, rows; item && row < end; row += rows) {
        const int64_t d = row / part->height, h = row % part->height;
        rows = min64(part->height - h, end - row);
        struct copy copy = {.to = cell_at(to, 0, d, h, part->columns.first),
                            .from = cell_at(from, 0, d, h, part->columns.first),
                            .to_item = item,
                            .from_item = item,
                            .rank = 3,
                            .axes = {{part->columns.count, to->step[2], from->step[2], 0},
                                     {rows, to->step[1], from->step[1], 0},
                                     {part->channels, to->channel, from->channel, 0}}};
        copy_here(&copy);
    }
}

void stage_in(struct staged staged) {
    copy_part(&staged.part, staged.item, &staged.scratch, &staged.tensor);
}

void stage_out(struct staged staged) {
    copy_part(&staged.part, staged.item, &staged.tensor, &staged.scratch);
}
