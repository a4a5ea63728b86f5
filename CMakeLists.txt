cmake_minimum_required(VERSION 3.20)

file(STRINGS Cargo.toml version_line REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(kvloft VERSION ${version} DESCRIPTION "The KV-cache layer for C++ LLM inference engines" LANGUAGES C)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

option(KVLOFT_BUILD_TOOL "Build the kvloft command-line tool" ON)
option(KVLOFT_RECORDS "Build the flight recorder" ON)
option(KVLOFT_VALKEY "Build the Valkey and Redis tier" ON)
set(KVLOFT_CARGO_PROFILE release CACHE STRING "The cargo profile: release or dev")
find_program(KVLOFT_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin" REQUIRED)

string(REGEX REPLACE "^dev$" debug profile_dir "${KVLOFT_CARGO_PROFILE}")
set(cargo_flags --locked --manifest-path "${PROJECT_SOURCE_DIR}/Cargo.toml" --profile ${KVLOFT_CARGO_PROFILE})
list(APPEND cargo_flags --no-default-features)
if(KVLOFT_RECORDS)
  list(APPEND cargo_flags --features records)
endif()
if(KVLOFT_VALKEY)
  list(APPEND cargo_flags --features valkey)
endif()
set(soname libkvloft.so.${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set(built "${PROJECT_BINARY_DIR}/lib")
set(cargo_lib "${PROJECT_BINARY_DIR}/cargo/library")
file(MAKE_DIRECTORY "${built}")

# cargo knows what is out of date, so these run at every build. Naming the crate types leaves out the
# rlib, which would turn link-time optimisation off.
add_custom_target(kvloft_cargo ALL
  COMMAND "${KVLOFT_CARGO}" rustc ${cargo_flags} --target-dir "${cargo_lib}"
          --package kvloft --lib --crate-type cdylib,staticlib
  COMMAND "${CMAKE_COMMAND}" "-DFROM=${cargo_lib}/${profile_dir}" "-DTO=${built}" "-DSONAME=${soname}"
          "-DLINKER=${CMAKE_LINKER}" "-DNM=${CMAKE_NM}" "-DOBJCOPY=${CMAKE_OBJCOPY}" "-DAR=${CMAKE_AR}"
          -P "${PROJECT_SOURCE_DIR}/cmake/collect-libraries.cmake"
  BYPRODUCTS "${built}/${soname}" "${built}/libkvloft.a"
  USES_TERMINAL VERBATIM)

include(cmake/kvloft-targets.cmake)
kvloft_add_targets("${built}" "${PROJECT_SOURCE_DIR}/include" ${soname} GLOBAL)
add_dependencies(kvloft::kvloft kvloft_cargo)
add_dependencies(kvloft::static kvloft_cargo)

if(KVLOFT_BUILD_TOOL)
  set(cargo_tool "${PROJECT_BINARY_DIR}/cargo/tool")
  add_custom_target(kvloft_tool ALL
    COMMAND "${KVLOFT_CARGO}" build ${cargo_flags} --target-dir "${cargo_tool}" --package kvloft-cli
    USES_TERMINAL VERBATIM)
  install(PROGRAMS "${cargo_tool}/${profile_dir}/kvloft" TYPE BIN)
endif()

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/kvloft")
configure_package_config_file(cmake/kvloft-config.cmake.in kvloft-config.cmake
  INSTALL_DESTINATION "${package_dir}" PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(kvloft-config-version.cmake COMPATIBILITY SameMinorVersion)

install(FILES "${built}/${soname}" "${built}/libkvloft.so" "${built}/libkvloft.a" TYPE LIB)
install(DIRECTORY include/kvloft TYPE INCLUDE)
install(FILES "${PROJECT_BINARY_DIR}/kvloft-config.cmake" "${PROJECT_BINARY_DIR}/kvloft-config-version.cmake"
              cmake/kvloft-targets.cmake DESTINATION "${package_dir}")
install(FILES LICENSE TYPE DOC)
