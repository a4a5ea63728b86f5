cmake_minimum_required(VERSION 3.20)
project(kvloft_llama_bench CXX)

find_package(kvloft CONFIG REQUIRED)
find_package(llama REQUIRED)

add_executable(llama_bench llama_bench.cpp)
target_compile_features(llama_bench PRIVATE cxx_std_17)
target_link_libraries(llama_bench PRIVATE kvloft::kvloft llama)
