#!/bin/bash
# Copies a shared oneDNN so that it loads in any process, beside any other oneDNN and on an older libstdc++.
# Usage: private_onednn.sh LIBDNNL COPY LINK_OPTIONS RUNPATH [OPENMP]
# OPENMP is a library to take the place of libgomp. The tools are in $PATCHELF, $NM, $READELF and $STRIP.
set -euo pipefail
export LC_ALL=C
source=$1 copy=$2 link_options=$3 runpath=$4 openmp=${5-}
name=$(basename "$copy" .so)
prefix=${name#lib}_
draft=$copy.draft
trap 'rm -f "$draft" "$draft.names"' EXIT
"$STRIP" -o "$draft" "$source"

# A host's own oneDNN would take the place of ours, by SONAME or symbol by symbol. So every symbol gets a
# prefix: for the C API, the one that the linker's --wrap gives to the plugin's calls.
symbols=$("$NM" --dynamic --defined-only --format=posix "$draft" | cut -d ' ' -f 1)
sed -n 's/^dnnl_/--wrap=&/p' <<<"$symbols" >"$link_options"
sed "s/^dnnl_.*/& __wrap_&/; t; s/.*/& $prefix&/" <<<"$symbols" >"$draft.names"

# The calls of OpenMP get the prefix too, so that they cannot reach a runtime that the host has loaded.
if [[ $openmp ]]; then
    "$NM" --dynamic --undefined-only --format=posix "$draft" |
        sed -nE "s/^((GOMP|omp)_\w+).*/\1 $prefix\1/p" >>"$draft.names"
fi

# A build by GCC 14 or later needs CXXABI_1.3.15 for one function, which only ends the process. Make that
# std::terminate@GLIBCXX_3.4, by copying the hash and the name of the one version need over those of the other.
needs=$("$READELF" --version-info "$draft" | sed -n '/^Version needs/,$p')
offset_of_need() {
    echo $(($(awk '$3 == "Offset:" {print $4}' <<<"$needs") + $(awk -v n="$1" '$3 == n {print $1}' <<<"$needs" | tr -d :)))
}
if grep -qF CXXABI_1.3.15 <<<"$needs"; then
    echo __cxa_call_terminate _ZSt9terminatev >>"$draft.names"
    for field in 0 8; do
        dd if="$draft" of="$draft" bs=1 count=4 conv=notrunc status=none \
            skip=$(($(offset_of_need GLIBCXX_3.4) + field)) seek=$(($(offset_of_need CXXABI_1.3.15) + field))
    done
fi

"$PATCHELF" --rename-dynamic-symbols "$draft.names" "$draft"
[[ -z $openmp ]] || "$PATCHELF" --replace-needed libgomp.so.1 "$openmp" "$draft"
"$PATCHELF" --set-soname "$name.so" --set-rpath "$runpath" "$draft"
mv "$draft" "$copy"
