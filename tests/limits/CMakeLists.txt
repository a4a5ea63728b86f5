cmake_minimum_required(VERSION 3.20)
project(kvloft_test_limits CXX)

find_package(kvloft CONFIG REQUIRED)
foreach(program limits growth)
  add_executable(${program} ${program}.cpp)
  target_include_directories(${program} PRIVATE ../../c_tests)
  target_link_libraries(${program} kvloft::kvloft)
endforeach()
