# The package that find_package(tokenferry) finds.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tokenferry)
install(TARGETS tokenferry EXPORT tokenferry-targets)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT tokenferry-targets NAMESPACE tokenferry:: DESTINATION ${package_dir})
write_basic_package_version_file(tokenferry-config-version.cmake COMPATIBILITY SameMinorVersion)
configure_file(cmake/tokenferry-config.cmake.in tokenferry-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tokenferry-config.cmake ${PROJECT_BINARY_DIR}/tokenferry-config-version.cmake
  DESTINATION ${package_dir})
