include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(BOXRT_TEST_BUNDLE "" CACHE PATH "A native bundle of the model 'shapes', which enables the tests")

include(cmake/libtorch.cmake)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

add_library(boxrt SHARED
  src/api.cpp src/bundle_files.cpp src/device.cpp src/model.cpp src/plan.cpp src/request.cpp)
add_library(boxrt::boxrt ALIAS boxrt)
target_compile_features(boxrt PRIVATE cxx_std_20)
target_compile_options(boxrt PRIVATE -Wall -Wextra)
target_include_directories(boxrt PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Private, so that a program needs neither libtorch's headers nor a C++ compiler.
target_link_libraries(boxrt PRIVATE boxrt::libtorch OpenSSL::Crypto ${CMAKE_DL_LIBS})
target_link_options(boxrt PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map)
set_target_properties(boxrt PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  INSTALL_RPATH ${libtorch_root}/lib
  UNITY_BUILD ON)  # parsing libtorch's headers dominates the build time

install(TARGETS boxrt EXPORT boxrt)
install(FILES include/boxrt.h TYPE INCLUDE)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/boxrt)
install(EXPORT boxrt NAMESPACE boxrt:: FILE boxrtConfig.cmake DESTINATION ${package_directory})
write_basic_package_version_file(boxrtConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/boxrtConfigVersion.cmake DESTINATION ${package_directory})

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(examples)
endif()
if(BOXRT_TEST_BUNDLE)
  add_subdirectory(tests)
endif()
