# Finds what the build needs. If anything is missing, all of it comes from conda-forge into the build folder.
option(TENON_ONNXRUNTIME "Build the execution provider for ONNX Runtime" ON)
set(TENON_DEPS_PREFIX ${PROJECT_BINARY_DIR}/deps CACHE PATH "Where missing dependencies are installed")

function(has_definition result folder header macro value)
    file(STRINGS ${folder}/${header} line REGEX "^#define ${macro} +${value}$")
    if(NOT line)
        set(${result} FALSE PARENT_SCOPE)
    endif()
endfunction()

function(is_onednn_3 result folder)
    has_definition(${result} ${folder} oneapi/dnnl/dnnl_version.h DNNL_VERSION_MAJOR 3)
    # The plugin holds oneDNN to one thread by standing in for OpenMP, which no other threading runtime would heed.
    has_definition(${result} ${folder} oneapi/dnnl/dnnl_config.h DNNL_CPU_RUNTIME "DNNL_RUNTIME_(OMP|SEQ)")
    return(PROPAGATE ${result})
endfunction()

function(is_dlpack_1 result folder)
    has_definition(${result} ${folder} dlpack/dlpack.h DLPACK_MAJOR_VERSION 1)
    return(PROPAGATE ${result})
endfunction()

function(has_kernel_api result folder)
    has_definition(${result} ${folder} onnxruntime_c_api.h ORT_API_VERSION "(2[4-9]|[3-9][0-9])")
    return(PROPAGATE ${result})
endfunction()

function(renames_symbols result patchelf)
    execute_process(COMMAND ${patchelf} --help OUTPUT_VARIABLE help ERROR_VARIABLE help)
    if(NOT help MATCHES "--rename-dynamic-symbols")
        set(${result} FALSE PARENT_SCOPE)
    endif()
endfunction()

# Adds the description to the list `missing` unless find_<kind> succeeds.
macro(need description kind variable)
    cmake_language(CALL find_${kind} ${variable} ${ARGN})
    if(NOT ${variable})
        list(APPEND missing "${description}")
    endif()
endmacro()

macro(find_dependencies)
    set(missing "")
    need("oneDNN 3" path ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl_version.h VALIDATOR is_onednn_3)
    if(ONEDNN_INCLUDE_DIR)
        need("oneDNN 3's library" library ONEDNN_LIBRARY NAMES libdnnl.a dnnl NO_DEFAULT_PATH
             PATHS ${ONEDNN_INCLUDE_DIR}/.. PATH_SUFFIXES lib lib64 lib/${CMAKE_LIBRARY_ARCHITECTURE})
    endif()
    if(NOT ONEDNN_LIBRARY MATCHES "\\.a$")
        need("patchelf 0.18" program PATCHELF_PROGRAM patchelf VALIDATOR renames_symbols)
    endif()
    need("DLPack 1" path DLPACK_INCLUDE_DIR dlpack/dlpack.h VALIDATOR is_dlpack_1)
    need("xxHash 0.8" path XXHASH_INCLUDE_DIR xxhash.h)
    if(TENON_ONNXRUNTIME)
        need("ONNX Runtime 1.24's headers" path ONNXRUNTIME_INCLUDE_DIR onnxruntime_ep_c_api.h
             VALIDATOR has_kernel_api PATH_SUFFIXES onnxruntime onnxruntime/core/session)
    endif()
    if(TENON_ONNXRUNTIME AND TENON_TESTS)
        need("ONNX Runtime 1.24's library" library ONNXRUNTIME_LIBRARY onnxruntime)
    endif()
    if(TENON_TESTS)
        need("CUnit 2.1's headers" path CUNIT_INCLUDE_DIR CUnit/CUnit.h)
        need("CUnit 2.1's library" library CUNIT_LIBRARY NAMES libcunit.a cunit)
    endif()
    list(JOIN missing ", " missing)
endmacro()

function(give_up reason)
    message(FATAL_ERROR " Not found: ${missing}.\n ${reason}\n"
            " Or install those yourself, and name their folder in CMAKE_PREFIX_PATH: see docs/install.md.")
endfunction()

# Runs Python, which can import what is in the installer's folder.
function(run_python reason)
    execute_process(COMMAND ${CMAKE_COMMAND} -E env --modify PYTHONPATH=path_list_append:${installer}
                            ${Python_EXECUTABLE} ${ARGN} RESULT_VARIABLE failed)
    if(failed)
        give_up("${reason}")
    endif()
endfunction()

function(fetch_dependencies)
    message(STATUS "Not found: ${missing}. Fetching from conda-forge into ${TENON_DEPS_PREFIX}")
    find_package(Python 3.10 QUIET COMPONENTS Interpreter)
    if(NOT Python_FOUND)
        give_up("Fetching them needs Python 3.10 or later.")
    endif()
    set(installer ${PROJECT_BINARY_DIR}/rattler)
    if(NOT SKBUILD) # There it is among pyproject.toml's build requirements.
        run_python("Fetching them needs py-rattler 0.30 or later, which ${Python_EXECUTABLE} -m pip did not install."
                   -m pip install --quiet --upgrade --target ${installer} "py-rattler>=0.30")
    endif()
    set(packages "onednn 3.13.* omp*" "dlpack 1.*" xxhash "patchelf >=0.18")
    if(TENON_TESTS)
        list(APPEND packages cunit)
    endif()
    if(TENON_ONNXRUNTIME)
        list(APPEND packages "onnxruntime-cpp 1.24.* *cpu")
    endif()
    run_python("Fetching them failed, as shown above. It needs py-rattler 0.30 or later, and access to conda-forge."
               ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch.py ${TENON_DEPS_PREFIX} ${packages})
endfunction()

list(APPEND CMAKE_PREFIX_PATH $ENV{CONDA_PREFIX} ${TENON_DEPS_PREFIX})
find_dependencies()
if(missing)
    fetch_dependencies()
    find_dependencies()
endif()
if(missing)
    give_up("They are in ${TENON_DEPS_PREFIX}, where CMake does not look: is this a cross build?")
endif()

find_package(Threads REQUIRED)
