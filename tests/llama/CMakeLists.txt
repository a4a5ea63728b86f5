cmake_minimum_required(VERSION 3.20)
project(kvloft_llama_tests CXX)

find_package(kvloft CONFIG REQUIRED)
find_package(llama REQUIRED)
find_package(Threads REQUIRED)

add_executable(llama_tests main.cpp resume.cpp identity.cpp tracking.cpp faults.cpp checkpoints.cpp tails.cpp
               slots.cpp)
target_compile_features(llama_tests PRIVATE cxx_std_17)
target_compile_options(llama_tests PRIVATE -O1)
target_link_libraries(llama_tests PRIVATE kvloft::kvloft llama Threads::Threads)
target_link_options(llama_tests PRIVATE -Wl,--wrap=llama_state_seq_set_data_ext,--wrap=llama_decode)
