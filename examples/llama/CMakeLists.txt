cmake_minimum_required(VERSION 3.20)
project(kvloft_llama_example CXX)

find_package(kvloft CONFIG REQUIRED)
find_package(llama REQUIRED)

add_executable(resume resume.cpp)
target_compile_features(resume PRIVATE cxx_std_17)
target_link_libraries(resume PRIVATE kvloft::kvloft llama)
