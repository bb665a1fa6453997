# Builds inside boxrt's tree, or standalone against an installed copy.
cmake_minimum_required(VERSION 3.21)
project(boxrt_example LANGUAGES C)

if(NOT TARGET boxrt::boxrt)
  find_package(boxrt REQUIRED)
endif()

add_executable(move_box move_box.c)
target_link_libraries(move_box PRIVATE boxrt::boxrt)
