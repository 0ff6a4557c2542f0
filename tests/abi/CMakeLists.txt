add_library(abi_layout OBJECT layout.c)
target_link_libraries(abi_layout PRIVATE tenon)

foreach(eager 0 1)
    add_library(probe_plugin_${eager} MODULE probe_plugin.c)
    target_compile_definitions(probe_plugin_${eager} PRIVATE EAGER=${eager})
    target_link_libraries(probe_plugin_${eager} PRIVATE tenon_core)
endforeach()
add_library(broken_plugin MODULE broken_plugin.c)
target_link_libraries(broken_plugin PRIVATE tenon_abi m)

add_library(abi_fixture INTERFACE)
target_include_directories(abi_fixture INTERFACE ${PROJECT_SOURCE_DIR}/registry/lib/include)
target_compile_definitions(abi_fixture INTERFACE PROBE_PATH="$<TARGET_FILE:probe_plugin_0>"
                           EAGER_PROBE_PATH="$<TARGET_FILE:probe_plugin_1>" LIBTENON_PATH="$<TARGET_FILE:tenon>")
target_link_libraries(abi_fixture INTERFACE test_support tenon_problem)
add_dependencies(abi_fixture tenon tenon_cpu probe_plugin_0 probe_plugin_1)

foreach(name test_cache test_limits test_load test_memory test_registry test_reload test_threads)
    add_executable(${name} ${name}.c)
    target_link_libraries(${name} PRIVATE abi_fixture $<$<NOT:$<STREQUAL:${name},test_reload>>:tenon>)
    add_test(NAME ${name} COMMAND ${name})
endforeach()

target_sources(test_threads PRIVATE ${PROJECT_SOURCE_DIR}/registry/lib/cgroup.c)

add_executable(test_large test_large.c)
target_link_libraries(test_large PRIVATE abi_fixture tenon)

add_test(NAME test_cli COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/test_cli.sh $<TARGET_FILE:tenon_cli>
                               $<TARGET_FILE:broken_plugin>)
foreach(isa IN LISTS TENON_ISAS)
    add_test(NAME tenon_check_${isa} COMMAND tenon_cli check)
    hold_to_isa(tenon_check_${isa} ${isa})
endforeach()

# Built for real against an installation, by tests/reliability.sh. This tells the linter its flags.
add_library(crowded_host OBJECT EXCLUDE_FROM_ALL consumer/crowded_host.c)
target_compile_options(crowded_host PRIVATE -fopenmp)
target_link_libraries(crowded_host PRIVATE abi_fixture tenon_onednn)
