# The execution provider for ONNX Runtime. It needs the headers alone: its host hands it the API.
add_library(tenon_onnxruntime MODULE ask.c claim.c kernel.c lstm.c model.c node.c partition.c pool.c program.c
            provider.c region.c spelling.c statement.c translate.c windows.c worth.c)
target_include_directories(tenon_onnxruntime SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(tenon_onnxruntime PRIVATE tenon Threads::Threads m)
add_dependencies(tenon_onnxruntime tenon_cpu)
set_target_properties(tenon_onnxruntime PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS tenon_onnxruntime LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})

if(TENON_PYTHON)
    file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libtenon_onnxruntime.so
         ${TENON_PYTHON_STAGE}/libtenon_onnxruntime.so SYMBOLIC)
endif()

if(TENON_TESTS)
    add_executable(onnxruntime_host ${PROJECT_SOURCE_DIR}/docs/examples/onnxruntime_host.c)
    target_include_directories(onnxruntime_host SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
    target_link_libraries(onnxruntime_host PRIVATE ${ONNXRUNTIME_LIBRARY})
endif()
