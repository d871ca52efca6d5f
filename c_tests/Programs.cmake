# The programs that the tests run.

enable_language(CXX)
set(header "${PROJECT_SOURCE_DIR}/include/kvscope/c_api.h")
include_directories(support "${PROJECT_SOURCE_DIR}/include")
# The tests spend their time in the library, so quick builds and exact line numbers matter more.
add_compile_options(-Og -g)
link_libraries(m Threads::Threads)

configure_file(header/alone.c alone.cpp COPYONLY)
add_executable(header_c99 header/alone.c)
add_executable(header_cxx17 "${CMAKE_CURRENT_BINARY_DIR}/alone.cpp")
foreach(program header_c99 header_cxx17)
  set_target_properties(${program} PROPERTIES
    C_STANDARD 99 C_EXTENSIONS OFF CXX_STANDARD 17 CXX_EXTENSIONS OFF NO_SYSTEM_FROM_IMPORTED ON)
  target_compile_options(${program} PRIVATE -pedantic)
  target_link_libraries(${program} PRIVATE kvscope::shared)
endforeach()

set(manual "${PROJECT_SOURCE_DIR}/docs/c-api.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${header}" "${manual}")
file(READ "${manual}" manual_text)
string(REGEX REPLACE ".*```c\n([^`]*)```.*" "\\1" example "${manual_text}")
file(CONFIGURE OUTPUT manual_example.c CONTENT "${example}" @ONLY)
add_executable(manual_example "${CMAKE_CURRENT_BINARY_DIR}/manual_example.c")
target_link_libraries(manual_example PRIVATE kvscope::shared)

# Suites that share a run share a store, so their order matters: an optimizer stays set, and
# `updaters` ends by freeing the store, which gives the later ones a new one.
set(store_suites transfer rows bad_requests bad_handles dlpack threads tables optimizer)
set(process_suites arrays views sparse settings profiler marks statistics cycles updaters)
set(job_suites ordering server_profiler)

set(suite_sources ${store_suites} ${process_suites} ${job_suites}
  asynchronous compression server_callbacks four_traces trainer_traces unique_names)
list(TRANSFORM suite_sources REPLACE ".+" "suites/\\0.c")
# The programs from here on read traces.
find_path(KVSCOPE_JANSSON_INCLUDE jansson.h)
find_library(KVSCOPE_JANSSON jansson)
if(NOT KVSCOPE_JANSSON OR NOT KVSCOPE_JANSSON_INCLUDE)
  message(FATAL_ERROR "The C tests need jansson (on Debian, libjansson-dev). -DKVSCOPE_BUILD_TESTS=OFF leaves them out.")
endif()
include_directories(SYSTEM "${KVSCOPE_JANSSON_INCLUDE}")
link_libraries("${KVSCOPE_JANSSON}")
set(trace_support support/check.c support/trace.c)
set(support ${trace_support} support/array.c support/store.c)

add_library(suites OBJECT ${suite_sources} ${support} support/runner.c)
add_executable(suites_linked $<TARGET_OBJECTS:suites>)
target_link_libraries(suites_linked PRIVATE kvscope::shared)
add_executable(suites_static $<TARGET_OBJECTS:suites>)
target_link_libraries(suites_static PRIVATE kvscope::static)

# For dlopen, a macro for each function of the header looks it up by name.
file(READ "${header}" declarations)
string(REGEX MATCHALL "\n(int |const char \\*)[A-Za-z0-9]+" macros "${declarations}")
list(TRANSFORM macros REPLACE ".*[ *](.+)" "#define \\1 ((__typeof__(&\\1))look_up(\"\\1\"))")
list(JOIN macros "\n" macros)
file(CONFIGURE OUTPUT looked_up.h CONTENT "${macros}\n")

add_executable(suites_dlopen ${suite_sources} ${support} support/runner.c support/look_up.c)
add_executable(unload unload.c ${trace_support})
add_executable(reload reload.c support/check.c)
foreach(program suites_dlopen unload reload)
  target_compile_definitions(${program} PRIVATE THROUGH_DLOPEN "KVSCOPE_LIBRARY=\"$<TARGET_FILE:kvscope::shared>\"")
  target_include_directories(${program} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
  target_link_libraries(${program} PRIVATE ${CMAKE_DL_LIBS})
  add_dependencies(${program} kvscope_cargo)
endforeach()

add_executable(abandon abandon.c ${support})
target_link_libraries(abandon PRIVATE kvscope::shared)

if(NOT lacking_mxnet)
  add_library(conformance OBJECT ${support} conformance/arrays.c conformance/job.c conformance/local.c
    conformance/main.c conformance/statistics.c conformance/transfers.c)
  target_compile_definitions(conformance PRIVATE WITH_MXNET_HEADER)
  target_include_directories(conformance SYSTEM PRIVATE "${KVSCOPE_MXNET_DIR}/include")
  add_executable(conformance_kvscope $<TARGET_OBJECTS:conformance>)
  target_link_libraries(conformance_kvscope PRIVATE kvscope::shared)
  add_executable(conformance_mxnet $<TARGET_OBJECTS:conformance>)
  target_link_libraries(conformance_mxnet PRIVATE "${KVSCOPE_MXNET_DIR}/libmxnet.so")
endif()
