# The same two targets, for a build tree and for an installed package.
function(kvloft_add_targets lib_dir include_dir soname)
  add_library(kvloft::kvloft SHARED IMPORTED ${ARGN})
  set_target_properties(kvloft::kvloft PROPERTIES
    IMPORTED_LOCATION "${lib_dir}/${soname}"
    IMPORTED_SONAME "${soname}"
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}")

  add_library(kvloft::static STATIC IMPORTED ${ARGN})
  set_target_properties(kvloft::static PROPERTIES
    IMPORTED_LOCATION "${lib_dir}/libkvloft.a"
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}"
    INTERFACE_LINK_LIBRARIES "util;rt;pthread;m;dl")

  # A project in C alone cannot be asked for a C++ standard.
  if(CMAKE_CXX_COMPILER_LOADED)
    set_property(TARGET kvloft::kvloft kvloft::static PROPERTY INTERFACE_COMPILE_FEATURES cxx_std_17)
  endif()
endfunction()
