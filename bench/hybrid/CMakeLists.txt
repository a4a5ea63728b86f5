cmake_minimum_required(VERSION 3.20)
project(kvloft_bench_hybrid CXX)

find_package(kvloft CONFIG REQUIRED)
foreach(program exports spaces)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} kvloft::kvloft)
endforeach()
