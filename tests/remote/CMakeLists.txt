cmake_minimum_required(VERSION 3.20)
project(kvloft_remote_tests C)

find_package(kvloft CONFIG REQUIRED)
foreach(source valkey.c mooncake.c segment_owner.c ../../c_tests/conformance.c ../../c_tests/cache.c
               ../../c_tests/pages.c)
  get_filename_component(program ${source} NAME_WE)
  add_executable(${program} ${source})
  target_include_directories(${program} PRIVATE ../../c_tests "${MOONCAKE_INCLUDE}")
  target_link_libraries(${program} kvloft::kvloft dl pthread)
endforeach()
add_library(stock_mooncake SHARED stock_mooncake.c)
target_link_libraries(stock_mooncake dl)
