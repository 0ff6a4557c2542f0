# The Python package: an abi3 extension and the modules in tenon/. A working copy is staged in build/python/tenon.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
set(TENON_PYTHON_STAGE ${PROJECT_BINARY_DIR}/python/tenon CACHE INTERNAL "The staged package")

file(GLOB extension_sources CONFIGURE_DEPENDS *.c ../hosts/pytorch/*.c)
Python_add_library(tenon_python MODULE ${extension_sources})
target_compile_definitions(tenon_python PRIVATE Py_LIMITED_API=0x030B0000 TENON_WITH_CUDA=$<BOOL:${TENON_CUDA}>)
# PyTorch reports errors as C++ exceptions, which pass through the hooks and must run their clean-ups.
target_compile_options(tenon_python PRIVATE -fexceptions)
target_link_libraries(tenon_python PRIVATE tenon tenon_bridge ${CMAKE_DL_LIBS})
add_dependencies(tenon_python tenon_cpu)
if(TENON_CUDA)
    add_dependencies(tenon_python tenon_cuda)
endif()
set_target_properties(tenon_python PROPERTIES OUTPUT_NAME _core SUFFIX .abi3.so
                      LIBRARY_OUTPUT_DIRECTORY ${TENON_PYTHON_STAGE})

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tenon tenon/*.py tenon/*.pyi
     tenon/py.typed)
foreach(module IN LISTS modules)
    cmake_path(GET module PARENT_PATH folder)
    file(MAKE_DIRECTORY ${TENON_PYTHON_STAGE}/${folder})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/tenon/${module} ${TENON_PYTHON_STAGE}/${module} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${TENON_PYTHON_STAGE}/bin SYMBOLIC)

# PyTorch finds torch.compile's backends in the metadata of installed packages, so the staged one has some too.
set(metadata ${PROJECT_BINARY_DIR}/python/tenon_backend.dist-info)
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml backend REGEX "^tenon = .*:backend.$")
string(REPLACE "\"" "" backend "${backend}")
file(WRITE ${metadata}/entry_points.txt "[torch_dynamo_backends]\n${backend}\n")
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: tenon-backend\nVersion: ${PROJECT_VERSION}\n")
