# libtenon: the host's side of the plugin interface.
add_library(tenon SHARED answers.c cache.c cgroup.c mailbox.c registry.c run.c stats.c threads.c weights.c workspace.c)
target_include_directories(tenon PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tenon PUBLIC tenon_abi PRIVATE tenon_bridge Threads::Threads ${CMAKE_DL_LIBS} m)
# The default threads stay for the life of the process, so their code must outlive dlclose.
target_link_options(tenon PRIVATE LINKER:-z,nodelete)

set(digest_flags_avx2 -mavx2)
set(digest_flags_avx512 -mavx512f)
foreach(isa IN LISTS TENON_ISAS)
    add_library(tenon_digest_${isa} OBJECT digest.c)
    target_compile_definitions(tenon_digest_${isa} PRIVATE DIGEST_FUNCTION=digest_${isa})
    target_compile_options(tenon_digest_${isa} PRIVATE ${digest_flags_${isa}})
    target_include_directories(tenon_digest_${isa} SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
    target_sources(tenon PRIVATE $<TARGET_OBJECTS:tenon_digest_${isa}>)
endforeach()
