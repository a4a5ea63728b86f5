cmake_minimum_required(VERSION 3.20)
project(kvloft_fault_tests C CXX)

find_package(kvloft CONFIG REQUIRED)
find_package(Threads REQUIRED)
foreach(source callbacks.cpp forks.c full_disk.c kill.c low_limits.cpp mid_write.c power_loss.c soak.c
               system_calls.c)
  cmake_path(GET source STEM program)
  add_executable(${program} ${source})
  target_include_directories(${program} PRIVATE ../../c_tests)
  target_link_libraries(${program} kvloft::kvloft Threads::Threads)
endforeach()

add_executable(unload unload.c)
target_include_directories(unload PRIVATE "$<TARGET_PROPERTY:kvloft::kvloft,INTERFACE_INCLUDE_DIRECTORIES>")
target_compile_definitions(unload PRIVATE "KVLOFT_LIBRARY=\"$<TARGET_FILE:kvloft::kvloft>\"")
target_link_libraries(unload ${CMAKE_DL_LIBS})
