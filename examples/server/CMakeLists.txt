cmake_minimum_required(VERSION 3.20)
project(kvloft_server_example CXX)

find_package(kvloft CONFIG REQUIRED)
find_package(llama REQUIRED)
find_package(Threads REQUIRED)

add_executable(server main.cpp)
target_compile_features(server PRIVATE cxx_std_17)
target_link_libraries(server PRIVATE kvloft::kvloft llama Threads::Threads)
