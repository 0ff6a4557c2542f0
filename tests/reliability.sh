#!/bin/bash
# The checks of docs/reliability.md that need a build or a tool of their own. Run `make` first.
# Usage: tests/reliability.sh [abi | install | address | fuzz | thread | arm | large | baseline]...
# With no argument it runs all but the last two. FULL=1 adds the slow tests that they leave out. FUZZ_SECONDS runs each
# fuzzer, or the one named in FUZZER, for that long from a new seed.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$(realpath "${BUILD:-build}")
jobs=${JOBS:-$(nproc)}

cached() {
    sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt"
}

# Shows a command's output only if it fails.
quietly() {
    "$@" &>"$build/reliability.log" || { tail -n 80 "$build/reliability.log" && return 1; }
}

# variant NAME C_FLAGS CMAKE_ARGUMENT...: configures $build/NAME on the main build's dependencies.
variant() {
    quietly cmake -S . -B "$build/$1" -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS="$2" -DTENON_ONNXRUNTIME=OFF \
        -DTENON_BENCHMARK=OFF -DCMAKE_PREFIX_PATH="$(cached CMAKE_PREFIX_PATH)" \
        -DTENON_DEPS_PREFIX="$(cached TENON_DEPS_PREFIX)" "${@:3}"
}

# make_targets NAME TARGET...
make_targets() {
    quietly cmake --build "$build/$1" --parallel "$jobs" --target "${@:2}"
}

# run_tests NAME SLOW IMPOSSIBLE: builds and runs the tests, but for those that match either expression.
run_tests() {
    make_targets "$1" all differential
    quietly ctest --test-dir "$build/$1" --parallel "$jobs" --output-on-failure --no-tests=error -C Reliability \
        --exclude-regex "$3$([[ -v FULL ]] || echo "|$2")"
}

describe_abi() {
    variant abi -g -DCMAKE_C_COMPILER=gcc -DTENON_TESTS=OFF
    make_targets abi tenon
    printf '%s\n' '[suppress_type]' 'name_regexp = ^Tenon(Registry|Layer)$' 'drop = yes' >"$build/abi/private"
    abidw --exported-interfaces-only --suppressions "$build/abi/private" --no-corpus-path --no-comp-dir-path \
        --short-locs --no-show-locs --no-elf-needed --no-architecture --drop-undefined-syms --type-id-style hash \
        "$build/abi/lib/libtenon.so"
}

check_abi() {
    local compiler
    for compiler in "gcc -std=c"{99,11} "clang -std=c"{99,11} {g++,clang++}" -std=c++17 -x c++"; do
        $compiler -fsyntax-only -Wall -Wextra -Wpedantic -Wconversion -Werror -Iplugin/include -Iregistry/lib/include \
            -isystem "$(cached DLPACK_INCLUDE_DIR)" -isystem "$(cached ONNXRUNTIME_INCLUDE_DIR)" \
            tests/abi/layout.c docs/examples/{host,onnxruntime_host}.c
    done
    [[ $(nm --dynamic --defined-only --just-symbols "$build/lib/libtenon_cpu.so") == tenon_get_plugin ]]
    mkdir -p "$build/abi"
    describe_abi >"$build/abi/libtenon.abi"
    abidiff tests/abi/libtenon.abi "$build/abi/libtenon.abi"
}

# Records an addition to the ABI.
check_baseline() {
    describe_abi >tests/abi/libtenon.abi
}

# The installation is moved before use, and its programs get an empty environment.
check_install() {
    local folder=$build/install onednn
    onednn=$(cached ONEDNN_LIBRARY)
    rm -rf "$folder"
    quietly cmake --install "$build" --prefix "$folder/first"
    mv "$folder/first" "$folder/prefix"
    quietly env -i "$folder/prefix/bin/tenon" check
    quietly cmake -S tests/abi/consumer -B "$folder/consumer" -DCMAKE_PREFIX_PATH="$folder/prefix" \
        -DONEDNN_LIBRARY="$onednn" -DONEDNN_INCLUDE_DIR="$(cached ONEDNN_INCLUDE_DIR)"
    make_targets install/consumer all
    quietly env -i "$folder/consumer/crowded_host"
    local package
    package=$(find "$folder/prefix" -name tenon.pc)
    # shellcheck disable=SC2046
    cc docs/examples/host.c -o "$folder/host" $(pkg-config --cflags --libs "$package") \
        -Wl,-rpath,"$(pkg-config --variable=libdir "$package")"
    [[ $(env -i "$folder/host") == "3.5 0.5 0.5 6.5" ]]
}

sanitized="-O1 -g1 -DTENON_SANITIZED"
export TSAN_OPTIONS=halt_on_error=1 UBSAN_OPTIONS="halt_on_error=1 print_stacktrace=1"

address_variant() {
    variant address "$sanitized -fsanitize=address,undefined" -DCMAKE_C_COMPILER=clang -DTENON_FUZZ=ON
}

# test_memory replaces malloc, as the sanitizers do. On the lesser instruction sets, a few hundred random cases stand in
# for the operators' unit tests.
check_address() {
    address_variant
    run_tests address '^test_.*_(baseline|avx2)$' test_memory
}

check_fuzz() {
    address_variant
    local source name limits=(-seed=1 -runs=2000)
    [[ -v FUZZ_SECONDS ]] && limits=(-max_total_time="$FUZZ_SECONDS" -timeout=120)
    for source in tests/fuzz/fuzz_${FUZZER:-*}.c; do
        name=$(basename "$source" .c)
        make_targets address "$name"
        quietly "$build/address/bin/$name" "${limits[@]}" -max_len=512 -len_control=0 -entropic=0 \
            -artifact_prefix="$build/"
        echo "$name: $(tail -n 1 "$build/reliability.log")"
    done
}

check_thread() {
    variant thread "$sanitized -fsanitize=thread" -DCMAKE_C_COMPILER=clang
    run_tests thread '_(baseline|avx2)$|demo|test_(cli|reload|conv_locality)' test_memory
}

# No oneDNN for Arm is needed: a stand-in that implements nothing leaves all the work to Tenon's own kernels.
check_arm() {
    mkdir -p "$build/arm"
    grep -ohE '\bdnnl_[a-z0-9_]+\(' plugin/onednn/*.c | sort -u |
        sed -E 's/^dnnl_get_.*/int &void) { return 0; }/; t; s/.*/int &void) { return 3; }/' |
        aarch64-linux-gnu-gcc -x c -fPIC -c -o "$build/arm/dnnl.o" -
    aarch64-linux-gnu-ar rcs "$build/arm/libdnnl.a" "$build/arm/dnnl.o"
    aarch64-linux-gnu-ar rcs "$build/arm/libstdc++.a"
    variant arm -O1 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
        -DCMAKE_MODULE_LINKER_FLAGS="-L$build/arm" -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 \
        -DONEDNN_LIBRARY="$build/arm/libdnnl.a" -DCUNIT_LIBRARY=/usr/lib/aarch64-linux-gnu/libcunit.a
    run_tests arm '^test_(conv_|graph_baseline|lstm|pool|reload)|demo' 'cuda|test_(cli|convert|limits|load|memory)'
}

check_large() {
    make_targets . test_large
    "$build/bin/test_large"
}

(($#)) || set -- abi install address fuzz thread arm
for check; do
    start=$SECONDS
    "check_$check"
    echo "$check: passed in $((SECONDS - start)) s"
done
