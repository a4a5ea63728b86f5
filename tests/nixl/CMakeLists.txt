cmake_minimum_required(VERSION 3.20)
project(kvloft_nixl_test CXX)

find_package(kvloft CONFIG REQUIRED)
add_executable(nixl main.cpp)
target_include_directories(nixl SYSTEM PRIVATE "${NIXL_HEADER_DIR}")
target_link_libraries(nixl kvloft::kvloft "${NIXL_LIBRARY}")
target_link_options(nixl PRIVATE LINKER:--allow-shlib-undefined)
