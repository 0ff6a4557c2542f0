add_executable(demo demo.c)
target_link_libraries(demo PRIVATE tenon_abi ${CMAKE_DL_LIBS} m)
add_dependencies(demo tenon_cpu)
add_test(NAME demo COMMAND demo $<TARGET_FILE:tenon_cpu>)

add_executable(host host.c)
target_link_libraries(host PRIVATE tenon)
add_dependencies(host tenon_cpu)
add_test(NAME example_host COMMAND host)
set_tests_properties(example_host PROPERTIES PASS_REGULAR_EXPRESSION "^3.5 0.5 0.5 6.5\n$")

add_executable(example_graph graph.c)
target_link_libraries(example_graph PRIVATE tenon)
add_dependencies(example_graph tenon_cpu)
add_test(NAME example_graph COMMAND example_graph)
set_tests_properties(example_graph PROPERTIES PASS_REGULAR_EXPRESSION "^1 5 9\n1 5 9 13 17\n$")

add_library(scale_plugin MODULE scale_plugin.c)
target_link_libraries(scale_plugin PRIVATE tenon_abi)
add_test(NAME example_plugin COMMAND tenon_cli check $<TARGET_FILE:scale_plugin>)

if(TENON_PYTHON)
    add_test(NAME example_ctypes_host COMMAND ${Python_EXECUTABLE} -I ${CMAKE_CURRENT_SOURCE_DIR}/ctypes_host.py
                                              $<TARGET_FILE:tenon_cpu>)
    set_tests_properties(example_ctypes_host PROPERTIES PASS_REGULAR_EXPRESSION "^3.5 0.5 0.5 6.5\n$")
endif()
