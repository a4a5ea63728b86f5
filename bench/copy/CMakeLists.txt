cmake_minimum_required(VERSION 3.20)
project(kvloft_bench_copy CXX)

find_package(kvloft CONFIG REQUIRED)
add_executable(host host.cpp)
target_link_libraries(host kvloft::kvloft)

include(../../examples/paged/cuda-driver.cmake)
if(TARGET cuda_driver)
  add_executable(device device.cpp)
  target_link_libraries(device kvloft::kvloft cuda_driver)
endif()
