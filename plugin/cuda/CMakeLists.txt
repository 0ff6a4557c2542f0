# All of the CUDA plugin but its kernels is C, and the tests link it to a stand-in for them.
add_library(tenon_cuda_operators OBJECT EXCLUDE_FROM_ALL operators.c ../tile/copy_plan.c ../ops/convert/schema.c
            ../ops/pool/schema.c)
target_link_libraries(tenon_cuda_operators PUBLIC tenon_core)
if(NOT TENON_CUDA)
    return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80 90)
endif()
enable_language(CUDA)
add_library(tenon_cuda MODULE kernels.cu)
target_link_libraries(tenon_cuda PRIVATE tenon_cuda_operators)
target_link_options(tenon_cuda PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/../exports.map)
install(TARGETS tenon_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
