include(AddTest.cmake)
include(Programs.cmake)

set(kvscope $<TARGET_FILE:kvscope::command>)
set(library $<TARGET_FILE:kvscope::shared>)
set(linked $<TARGET_FILE:suites_linked>)
set(job ${kvscope} launch -n 2 -s 2 --)

# The header, the exports and the manual.
kvscope_test(header.c99 LABELS quick COMMAND $<TARGET_FILE:header_c99>)
kvscope_test(header.cxx17 LABELS quick COMMAND $<TARGET_FILE:header_cxx17>)
kvscope_test(exports.header LABELS quick COMMAND "${scripts}/check_names" header ${library} "${header}")
kvscope_test(manual.functions LABELS quick COMMAND "${scripts}/check_names" manual ${library} "${manual}")
kvscope_test(manual.example LABELS quick
  COMMAND bash -o pipefail -c "\"$0\" | grep -x '3 6'" $<TARGET_FILE:manual_example>)
kvscope_test(exports.mxnet NEEDS mxnet LABELS quick
  COMMAND "${scripts}/check_names" mxnet ${library} "${KVSCOPE_MXNET_DIR}/include/mxnet/c_api.h")
kvscope_test(exports.prototypes NEEDS mxnet LABELS quick
  COMMAND "${CMAKE_C_COMPILER}" -std=c11 -Wall -Wextra -Werror -fsyntax-only "-I${PROJECT_SOURCE_DIR}/include"
          "-I${KVSCOPE_MXNET_DIR}/include" "${CMAKE_CURRENT_SOURCE_DIR}/header/beside_mxnet.c")

# Each suite by itself: in one process, in a job, or both.
foreach(suite IN LISTS process_suites ITEMS unique_names)
  kvscope_test(local.${suite} LABELS quick COMMAND ${linked} ${suite})
endforeach()
foreach(suite IN LISTS store_suites ITEMS compression)
  kvscope_test(local.${suite}.numbers LABELS quick COMMAND ${linked} ${suite} local numbers)
  kvscope_test(local.${suite}.names LABELS quick COMMAND ${linked} ${suite} Device names)
  kvscope_test(job.${suite}.numbers LABELS quick both_transports COMMAND ${job} ${linked} ${suite} dist_sync numbers)
  kvscope_test(job.${suite}.names LABELS quick both_transports
    COMMAND ${kvscope} launch -n 3 -s 3 -- ${linked} ${suite} dist_device_sync names)
endforeach()
foreach(suite IN LISTS job_suites)
  kvscope_test(job.${suite} LABELS quick both_transports COMMAND ${job} ${linked} ${suite} dist_sync names)
endforeach()
kvscope_test(job.asynchronous LABELS quick both_transports COMMAND ${job} ${linked} asynchronous dist_async)
set(callbacks ${linked} server_callbacks dist_sync names)
kvscope_job_test(job.server_callbacks LABELS quick SERVER ${callbacks} WORKER ${callbacks})
kvscope_test(job.four_traces TIMES 10 LABELS both_transports COMMAND ${job} ${linked} four_traces dist_sync)

# The suites together, through each other way to use the library.
string(JOIN , all_local ${store_suites} ${process_suites} compression)
string(JOIN , all_in_job ${job_suites} ${store_suites})
foreach(way dlopen static)
  kvscope_test(${way}.local COMMAND $<TARGET_FILE:suites_${way}> ${all_local})
  kvscope_test(${way}.job LABELS both_transports COMMAND ${job} $<TARGET_FILE:suites_${way}> ${all_in_job} dist_sync)
endforeach()
kvscope_test(dlopen.unload LABELS quick COMMAND $<TARGET_FILE:unload> ${library})

# Threads that outlive main have "possibly lost" blocks, so only definite leaks count.
set(valgrind "${KVSCOPE_VALGRIND}" --quiet --error-exitcode=99 --fair-sched=yes --read-inline-info=no
  --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite)
kvscope_test(valgrind.linked NEEDS valgrind COMMAND ${valgrind} ${linked} ${all_local})
kvscope_test(valgrind.dlopen NEEDS valgrind COMMAND ${valgrind} $<TARGET_FILE:suites_dlopen> transfer,profiler,cycles)
kvscope_test(valgrind.reload NEEDS valgrind COMMAND ${valgrind} $<TARGET_FILE:reload> ${library})
kvscope_test(valgrind.abandon NEEDS valgrind LABELS both_transports
  COMMAND "${scripts}/check_abandon" ${kvscope} $<TARGET_FILE:abandon> ${valgrind})
kvscope_job_test(valgrind.job NEEDS valgrind
  SERVER ${valgrind} ${kvscope} serve WORKER ${valgrind} ${linked} ${all_in_job} dist_sync names)
kvscope_job_test(valgrind.server_callbacks NEEDS valgrind SERVER ${valgrind} ${callbacks} WORKER ${callbacks})

include(adoption/Tests.cmake)
include(cuda/Tests.cmake)

foreach(part local job compressed_job)
  kvscope_test(conformance.${part} NEEDS mxnet LABELS quick both_transports
    COMMAND "${scripts}/compare_with_mxnet" ${kvscope}
            $<TARGET_FILE:conformance_mxnet> $<TARGET_FILE:conformance_kvscope> ${part})
endforeach()

kvscope_test(example.digits LABELS quick both_transports
  COMMAND "${scripts}/check_trainer" ${kvscope} $<TARGET_FILE:train_digits> ${linked})
kvscope_test(example.restarts LABELS both_transports
  COMMAND "${scripts}/check_restarts" ${kvscope} $<TARGET_FILE:train_digits>)
kvscope_job_test(example.custom_server LABELS quick
  SERVER $<TARGET_FILE:average_server> WORKER $<TARGET_FILE:average_worker>)
