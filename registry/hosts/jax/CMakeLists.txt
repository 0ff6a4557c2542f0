# The XLA FFI handler behind tenon.jax. Its one header comes with jaxlib, which need not be imported to find it.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.metadata import distribution; print(distribution('jaxlib').locate_file('jaxlib/include'))"
    OUTPUT_VARIABLE xla_include_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(tenon_jax MODULE handler.c team.c)
target_include_directories(tenon_jax SYSTEM PRIVATE ${xla_include_dir})
target_link_libraries(tenon_jax PRIVATE tenon)
set_target_properties(tenon_jax PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${TENON_PYTHON_STAGE} INSTALL_RPATH $ORIGIN)
if(SKBUILD)
    install(TARGETS tenon_jax LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
