cmake_minimum_required(VERSION 3.20)
project(kvloft_records_tests CXX)

find_package(kvloft CONFIG REQUIRED)
find_package(Threads REQUIRED)
add_executable(metrics ../../c_tests/metrics.cpp)
target_link_libraries(metrics kvloft::kvloft Threads::Threads)
