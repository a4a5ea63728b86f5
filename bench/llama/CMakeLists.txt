cmake_minimum_required(VERSION 3.20)
project(kvloft_llama_bench CXX)

find_package(kvloft CONFIG REQUIRED)
find_package(llama REQUIRED)

foreach(program llama_bench tiny_models_bench)
    add_executable(${program} ${program}.cpp)
    target_compile_features(${program} PRIVATE cxx_std_17)
    target_link_libraries(${program} PRIVATE kvloft::kvloft llama)
endforeach()
