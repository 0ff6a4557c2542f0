# oneDNN in a form that loads inside somebody else's process. The target tenon_onednn runs on the calling thread and
# has no OpenMP runtime. onednn_threaded keeps libgomp, for the benchmark's peer.

# The second entry is a Python environment's lib, as seen from site-packages/tenon. Where that has a libstdc++, the
# environment's other packages need it, and the first to be loaded serves the whole process.
set(TENON_RUNPATH "$ORIGIN")
if(SKBUILD)
    string(APPEND TENON_RUNPATH ":$ORIGIN/../../..")
endif()

# A shared oneDNN is copied to lib<name>.so. If a fourth argument names a library, that takes the place of libgomp.
function(add_onednn target name runpath)
    add_library(${target} INTERFACE)
    target_include_directories(${target} SYSTEM INTERFACE ${ONEDNN_INCLUDE_DIR})
    if(ONEDNN_LIBRARY MATCHES "\\.a$")
        target_link_libraries(${target} INTERFACE ${ONEDNN_LIBRARY} stdc++ Threads::Threads ${CMAKE_DL_LIBS})
        return()
    endif()
    set(copy ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/lib${name}.so)
    set(link_options ${PROJECT_BINARY_DIR}/${name}_link_options)
    set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/private_onednn.sh)
    add_custom_command(
        OUTPUT ${copy} ${link_options}
        COMMAND ${CMAKE_COMMAND} -E make_directory ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
        COMMAND ${CMAKE_COMMAND} -E env PATCHELF=${PATCHELF_PROGRAM} NM=${CMAKE_NM} READELF=${CMAKE_READELF}
                STRIP=${CMAKE_STRIP} bash ${script} ${ONEDNN_LIBRARY} ${copy} ${link_options} ${runpath} ${ARGN}
        DEPENDS ${ONEDNN_LIBRARY} ${script}
        COMMENT "Making a private copy of oneDNN" VERBATIM)
    add_custom_target(${target}_copy DEPENDS ${copy} ${link_options})
    add_dependencies(${target} ${target}_copy)
    target_link_libraries(${target} INTERFACE ${copy})
    target_link_options(${target} INTERFACE -Wl,@${link_options}) # clang would itself expand -Xlinker @file
endfunction()

add_onednn(tenon_onednn tenon_dnnl ${TENON_RUNPATH} libtenon_serial.so)
if(NOT ONEDNN_LIBRARY MATCHES "\\.a$")
    add_library(tenon_serial SHARED ${PROJECT_SOURCE_DIR}/plugin/onednn/serial.c)
    target_compile_definitions(tenon_serial PRIVATE SERIAL_LIBRARY)
    target_link_options(tenon_serial PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/plugin/onednn/serial.map)
    add_dependencies(tenon_onednn tenon_serial)
    install(TARGETS tenon_serial LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
    install(PROGRAMS ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libtenon_dnnl.so DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
target_link_libraries(tenon_cpu PRIVATE tenon_onednn)
set_target_properties(tenon_cpu PROPERTIES INSTALL_RPATH ${TENON_RUNPATH})

add_onednn(onednn_threaded bench_dnnl ${TENON_RUNPATH})
# A host may bring another OpenMP runtime at any time. Bound at load, as oneDNN's are, our calls reach the same one.
target_link_libraries(onednn_threaded INTERFACE -l:libgomp.so.1)
target_link_options(onednn_threaded INTERFACE LINKER:-z,now)
