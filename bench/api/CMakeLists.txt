cmake_minimum_required(VERSION 3.20)
project(kvloft_bench_api CXX)

find_package(kvloft CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
find_package(Threads REQUIRED)
add_executable(api main.cpp store.cpp cache.cpp pool.cpp routing.cpp records.cpp tool.cpp)
target_link_libraries(api kvloft::kvloft OpenSSL::Crypto Threads::Threads)
