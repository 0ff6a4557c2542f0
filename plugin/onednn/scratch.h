/* A worker's scratch for oneDNN: the objects that its primitives run through, and then their scratchpad. */
#ifndef TENON_ONEDNN_SCRATCH_H
#define TENON_ONEDNN_SCRATCH_H

#include "plugin/core/op.h"

enum { ONEDNN_SCRATCH_FLOATS = 64 << 10 };

/* Each worker's, that many floats into its own scratch, needs the first before its tiles and the second after them. */
void onednn_open_scratch(const struct call *call, int64_t at);
void onednn_close_scratch(const struct call *call, int64_t at);

#endif
