# The XLA FFI handler behind tenon.jax.
add_library(tenon_jax MODULE handler.c team.c ../../lib/mailbox.c)
target_link_libraries(tenon_jax PRIVATE tenon)
set_target_properties(tenon_jax PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${TENON_PYTHON_STAGE} INSTALL_RPATH $ORIGIN)
if(SKBUILD)
    install(TARGETS tenon_jax LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
