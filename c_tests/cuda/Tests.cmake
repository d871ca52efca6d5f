# The library's CUDA path, on the stand-in driver. scripts/test-gpu runs most of this on a real one.

set(stand_in_dir "${CMAKE_CURRENT_BINARY_DIR}/stand_in")
add_library(cuda_stand_in SHARED cuda/stand_in.c)
set_target_properties(cuda_stand_in PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${stand_in_dir}")
target_include_directories(cuda_stand_in PUBLIC cuda)

add_executable(suites_gpu $<TARGET_OBJECTS:suites> cuda/driver_calls.c cuda/gpu.c cuda/pieces.c cuda/work.c)
add_executable(sum_on_gpu "${PROJECT_SOURCE_DIR}/examples_c/cuda/sum_on_gpu.c")
foreach(program suites_gpu sum_on_gpu)
  target_link_libraries(${program} PRIVATE kvscope::shared cuda_stand_in)
endforeach()

set(on_stand_in env -u CUDA_VISIBLE_DEVICES "LD_LIBRARY_PATH=${stand_in_dir}" KVSCOPE_DEADLOCK_TIMEOUT=0.5)
set(on_gpu $<TARGET_FILE:suites_gpu>)
foreach(suites gpu driver_calls transfer,rows,optimizer)
  string(REGEX REPLACE ",.*" "" name ${suites})
  kvscope_test(cuda.local.${name} LABELS quick COMMAND ${on_stand_in} ${on_gpu} ${suites} device numbers gpu)
  kvscope_test(cuda.job.${name} LABELS both_transports
    COMMAND ${on_stand_in} ${job} ${on_gpu} ${suites} dist_device_sync names gpu)
endforeach()
kvscope_test(cuda.job.pieces LABELS both_transports COMMAND ${on_stand_in} bash -c
  "\"$@\" 2>&1 | tee /dev/stderr | grep -c 'failed as it should' | grep -x 2" -- ${job} ${on_gpu} pieces dist_sync numbers gpu)
kvscope_test(cuda.job.ordering COMMAND ${on_stand_in} ${job} ${on_gpu} ordering dist_sync numbers gpu)
kvscope_test(cuda.job.asynchronous COMMAND ${on_stand_in} ${job} ${on_gpu} asynchronous dist_async numbers gpu)
kvscope_test(example.cuda LABELS quick COMMAND ${on_stand_in} ${job} $<TARGET_FILE:sum_on_gpu>)
