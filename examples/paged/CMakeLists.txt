cmake_minimum_required(VERSION 3.20)
project(kvloft_paged_example CXX)

find_package(kvloft CONFIG REQUIRED)
add_executable(paged main.cpp)
target_link_libraries(paged kvloft::kvloft)

include(cuda-driver.cmake)
if(TARGET cuda_driver)
  target_link_libraries(paged cuda_driver)
endif()
