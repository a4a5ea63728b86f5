cmake_minimum_required(VERSION 3.20)
project(kvloft_fault_tests C)

find_package(kvloft CONFIG REQUIRED)
foreach(program kill full_disk)
  add_executable(${program} ${program}.c)
  target_include_directories(${program} PRIVATE ../../c_tests)
  target_link_libraries(${program} kvloft::kvloft)
endforeach()
