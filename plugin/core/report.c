/* Error messages and the log. */
#include "plugin/core/internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static bool verbose;

__attribute__((constructor)) static void read_environment(void) {
    const char *value = getenv("TENON_VERBOSE");
    verbose = value && *value && strcmp(value, "0") != 0;
}

bool log_wanted(const struct call *call) {
    return (verbose || call->context.log) && !call->nesting.parent;
}

void log_line(const struct call *call, const char *line) {
    if (call->context.log) call->context.log(call->context.log_user, line);
    else fprintf(stderr, "tenon: %s\n", line);
}

bool call_fail(struct call *call, TenonStatus status, const char *format, ...) {
    if (call->status != TENON_OK) return false;
    call->status = status;
    char line[640];
    const int verdict = snprintf(line, sizeof line, "%s ", status == TENON_UNSUPPORTED ? "declined" : "failed");
    const int at = verdict + snprintf(line + verdict, sizeof line - verdict, "%s: ", call->op->name);
    va_list values;
    va_start(values, format);
    vsnprintf(line + at, sizeof line - at, format, values);
    va_end(values);
    if (call->context.message) snprintf(call->context.message, call->context.message_bytes, "%s", line + verdict);
    if (log_wanted(call)) log_line(call, line);
    return false;
}

double log_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec * 1e-6;
}

static const char *layout_name(const struct view *view) {
    if (view->block > 1) return view->block == 8 ? ":c8" : ":c16";
    return view_is_channels_last(view) ? ":cl" : "";
}

void log_call(const struct call *call, double start) {
    enum { SHOWN_INPUTS = 6 };
    const double elapsed = log_clock() - start;
    char line[4096];
    size_t at = snprintf(line, sizeof line, "%s", call->op->name);
    for (int i = 0, shown = 0; i < call->in_count && shown < SHOWN_INPUTS; i++) {
        const struct view *view = &call->in[i];
        if (!view->present) continue;
        shown++;
        at += snprintf(line + at, sizeof line - at, " %s=%s:%s%s%s", arg_name(call, view).text,
                       shape_text(view->ndim, view->shape).text, dtype_name(view->dtype), layout_name(view),
                       input_is_constant(call, i) ? ":const" : "");
    }
    snprintf(line + at, sizeof line - at, " algorithm=%s target=%s workers=%d %.3f ms", call->algorithm,
             plugin_target(), call->workers, elapsed);
    log_line(call, line);
}
