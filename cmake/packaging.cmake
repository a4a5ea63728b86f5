# What an install holds beside the libraries and the CMake package, and the archives of it.

set(pc_dir "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig")
file(RELATIVE_PATH pc_to_prefix "${pc_dir}" "${CMAKE_INSTALL_PREFIX}")
file(RELATIVE_PATH pc_to_include "${pc_dir}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/kvloft.pc.in kvloft.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/kvloft.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

install(FILES THIRD-PARTY.txt TYPE DOC)
# The standard library is in the binaries too, and its notices come with the compiler.
cmake_path(REPLACE_FILENAME KVLOFT_CARGO rustc OUTPUT_VARIABLE rustc)
execute_process(COMMAND "${rustc}" --print sysroot
  OUTPUT_VARIABLE rust_sysroot OUTPUT_STRIP_TRAILING_WHITESPACE)
install(FILES "${rust_sysroot}/share/doc/rust/COPYRIGHT-library.html" TYPE DOC RENAME THIRD-PARTY-RUST.html OPTIONAL)

if(KVLOFT_BUILD_TOOL)
  set(shells bash zsh fish)
  set(completions bash-completion/completions/kvloft zsh/site-functions/_kvloft fish/vendor_completions.d/kvloft.fish)
  foreach(shell completion IN ZIP_LISTS shells completions)
    set(completion "${PROJECT_BINARY_DIR}/completions/${completion}")
    cmake_path(GET completion PARENT_PATH directory)
    file(MAKE_DIRECTORY "${directory}")
    add_custom_command(TARGET kvloft_tool POST_BUILD
      COMMAND "${cargo_tool}/${profile_dir}/kvloft" completions ${shell} > "${completion}" VERBATIM)
  endforeach()
  install(DIRECTORY "${PROJECT_BINARY_DIR}/completions/" TYPE DATA)
endif()

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CPACK_GENERATOR TGZ DEB)
  set(CPACK_PACKAGE_CONTACT "The kvloft developers")
  set(CPACK_PACKAGE_DESCRIPTION "The C and C++ libraries and headers, and the kvloft tool.")
  set(CPACK_PACKAGE_FILE_NAME "kvloft-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA "${PROJECT_SOURCE_DIR}/cmake/triggers")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
