#!/bin/bash
# The tenon command: check names each fault of a broken plugin, and bench and list work or say why not.
# Usage: test_cli.sh TENON BROKEN_PLUGIN
tenon=$1 broken=$2 failures=0
# The check must see a crash as a signal, in a sanitized build too.
export ASAN_OPTIONS=handle_segv=0 TSAN_OPTIONS=handle_segv=0

# expect STATUS WORDS ARGUMENT...
expect() {
    local output
    output=$("$tenon" "${@:3}" 2>&1)
    [[ $? == "$1" && $output == *"$2"* ]] && return
    printf 'FAULT=%s tenon %s\ndid not exit with %s and "%s":\n%s\n\n' "${FAULT-}" "${*:3}" "$1" "$2" "$output"
    failures=$((failures + 1))
}

FAULT=none expect 0 "example 1.0 passes" check "$broken"
FAULT=later_minor expect 0 "example 1.0 passes" check "$broken"
while read -r fault words; do
    FAULT=$fault expect 1 "$words" check "$broken"
done <<'END'
refuses_us           does not support ABI version 1.
other_major          has the major ABI version 2; it must be 1
takes_any_major      returns NULL for another major version
short_record         operator 0 has a size below that of ABI 1.0
lacks_run            operator 0 lacks one of its five functions
same_name            no two operators have the same name
no_samples           an operator has a sample
writes_past_end      touches nothing past a buffer's end
writes_before_start  touches nothing before a buffer's start
changes_input        changes no input
aborts               the process died: Aborted
exits                a sample runs
skips_element        does not depend on what the outputs and the workspace held
ignores_strides      any strides and byte offset
needs_task_order     the order of tasks
keeps_pointer        create copies the constant inputs
sets_rounding        the floating-point mode
ignores_size         structs may be shorter or longer
takes_any_attribute  an unknown attribute is TENON_UNSUPPORTED
clobbers_on_failure  has changed an output
no_message           fails without a message
prints               prints nothing unasked
END

expect 1 "cannot open shared object file" check no_such_file.so
expect 1 "is no plugin" list libm.so.6
expect 0 "conv_transpose (version 2" list
expect 0 "[floats, default 1]" list "$broken"
expect 2 "there is no command lsit" lsit
expect 0 "usage:" bench --help

expect 0 '"threads": 3, "median_ms": ' bench --json -s 0 -t 3 "convert x=2x3x4 y=:cl"
expect 0 "KB  max_pool x=1x2x8 kernel=2" bench -s 0 convert x=4 max_pool x=1x2x8 kernel=2
expect 2 "--threads must be" bench -t 0 convert x=4
expect 2 "bench needs a problem" bench
while IFS='|' read -r problem words; do
    expect 1 "$words" bench "$problem"
done <<'END'
gru x=4|has no operator 'gru'
convert z%s=4|no argument or attribute 'z%s'
convert x=4 axis|'axis' has no value
convert x=4x-1|x has the size '-1'
convert x=4:f31|x has the option 'f31'
convert x=4:2..1|two finite numbers in order
convert x=4 x=5|x is given twice
convert x=4 y=4|y is an output
convert x=4 axis=1.5|must hold integers
convert x=4294967296x4294967296|at most 2^56 bytes
conv_transpose x=1x8x4 weight=6x2x3|weight has 6 input channels
END
exit $((failures > 0))
