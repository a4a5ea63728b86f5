# Takes cargo's libraries from FROM to TO. The static one becomes a single object in which only
# kvloft_* is global, so that it cannot collide with another Rust library in the same program.
if(NOT "${FROM}/libkvloft.a" IS_NEWER_THAN "${TO}/libkvloft.a")
  return()
endif()

function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY "${TO}" OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
endfunction()

file(REMOVE "${TO}/${SONAME}" "${TO}/libkvloft.a")
run("${CMAKE_COMMAND}" -E copy "${FROM}/libkvloft.so" "${SONAME}")
file(CREATE_LINK "${SONAME}" "${TO}/libkvloft.so" SYMBOLIC)

run("${NM}" -D --defined-only "${SONAME}")
string(REGEX MATCHALL "kvloft_[a-z0-9_]+" exports "${output}")
list(TRANSFORM exports PREPEND "--undefined=")
run("${LINKER}" -r --force-group-allocation ${exports} "${FROM}/libkvloft.a" -o kvloft.o)
run("${OBJCOPY}" --wildcard "--keep-global-symbol=kvloft_*" --strip-debug
    --remove-section=.llvmbc --remove-section=.llvmcmd kvloft.o)
run("${AR}" rcs libkvloft.a kvloft.o)
file(REMOVE "${TO}/kvloft.o")
