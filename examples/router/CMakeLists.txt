cmake_minimum_required(VERSION 3.20)
project(kvloft_router CXX)

find_package(kvloft CONFIG REQUIRED)

add_executable(router router.cpp)
target_link_libraries(router PRIVATE kvloft::kvloft)
