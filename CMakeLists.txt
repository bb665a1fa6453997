cmake_minimum_required(VERSION 3.21)

file(STRINGS python/boxrt/__init__.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(boxrt VERSION ${version} LANGUAGES C CXX DESCRIPTION "Runs a native boxrt bundle")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  enable_testing()
endif()

add_subdirectory(runtime)
