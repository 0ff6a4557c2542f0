file(GLOB core_sources CONFIGURE_DEPENDS core/*.c)
file(GLOB_RECURSE op_sources CONFIGURE_DEPENDS ops/*.c tile/*.c onednn/*.c)
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.c)

add_library(tenon_core STATIC ${core_sources})
target_link_libraries(tenon_core PUBLIC tenon_bridge m)

add_library(tenon_cpu MODULE table.c ${op_sources})
target_link_libraries(tenon_cpu PRIVATE tenon_core)
target_include_directories(tenon_cpu SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# oneDNN keeps state on the host's threads, so its code must outlive dlclose.
target_link_options(tenon_cpu PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                    LINKER:-z,nodelete)
include(${PROJECT_SOURCE_DIR}/cmake/OneDNN.cmake)

set(TENON_ISAS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND TENON_ISAS avx2 avx512)
endif()
set(TENON_ISAS ${TENON_ISAS} PARENT_SCOPE)
set(flags_avx2 -mavx2 -mfma -mf16c -mbmi2)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
foreach(isa IN LISTS TENON_ISAS)
    add_library(tenon_kernels_${isa} OBJECT ${kernel_sources})
    target_compile_definitions(tenon_kernels_${isa} PRIVATE KERNEL_ISA=${isa})
    target_compile_options(tenon_kernels_${isa} PRIVATE ${flags_${isa}} $<$<CONFIG:Release>:-O2>)
    target_link_libraries(tenon_kernels_${isa} PRIVATE tenon_abi)
    target_link_libraries(tenon_cpu PRIVATE tenon_kernels_${isa})
endforeach()
