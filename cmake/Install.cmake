# The C installation: the libraries and, as the component `development`, headers, a CMake package and tenon.pc.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Tenon)
# plugin.h needs DLPack 1, which few systems have. The copy lies where it cannot replace the system's own.
set(dlpack_dir ${CMAKE_INSTALL_INCLUDEDIR}/tenon/third_party)
target_include_directories(tenon_abi INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
                           $<INSTALL_INTERFACE:${dlpack_dir}>)
set_target_properties(tenon_abi PROPERTIES EXPORT_NAME abi)
set_target_properties(tenon_cpu PROPERTIES EXPORT_NAME cpu)
install(TARGETS tenon tenon_abi tenon_cpu EXPORT Tenon LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})

install(DIRECTORY plugin/include/ registry/lib/include/ TYPE INCLUDE COMPONENT development)
install(FILES ${DLPACK_INCLUDE_DIR}/dlpack/dlpack.h DESTINATION ${dlpack_dir}/dlpack COMPONENT development)
install(EXPORT Tenon NAMESPACE Tenon:: FILE TenonConfig.cmake DESTINATION ${package_dir} COMPONENT development)
write_basic_package_version_file(TenonConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/TenonConfigVersion.cmake DESTINATION ${package_dir} COMPONENT development)

# Paths are relative to the file itself, so that the installation may move.
file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT tenon.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@headers@
plugin=${libdir}/libtenon_cpu.so

Name: Tenon
Description: Runs convolution, transposed convolution, LSTM, unpooling and format conversion on DLPack tensors
Version: @PROJECT_VERSION@
Cflags: -I${includedir} -I${includedir}/tenon/third_party
Libs: -L${libdir} -ltenon
]])
install(FILES ${PROJECT_BINARY_DIR}/tenon.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)
