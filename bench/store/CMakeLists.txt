cmake_minimum_required(VERSION 3.20)
project(kvloft_bench_store CXX)

find_package(kvloft CONFIG REQUIRED)
find_package(Threads REQUIRED)
add_executable(store main.cpp)
target_link_libraries(store kvloft::kvloft Threads::Threads)
