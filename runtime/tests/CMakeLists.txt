find_package(Threads REQUIRED)

add_executable(api_test api_test.c)
target_compile_options(api_test PRIVATE -Wall -Wextra -Wpedantic)
target_link_libraries(api_test PRIVATE boxrt::boxrt Threads::Threads m)

foreach(case IN ITEMS info seeds boxes first_frame padding cancel threads
        invalid_requests invalid_arguments)
  add_test(NAME ${case} COMMAND api_test ${BOXRT_TEST_BUNDLE} ${case})
endforeach()
