cmake_minimum_required(VERSION 3.20)
project(kvloft_bench_scaling CXX)

find_package(kvloft CONFIG REQUIRED)
add_executable(scaling main.cpp)
target_link_libraries(scaling kvloft::kvloft)
