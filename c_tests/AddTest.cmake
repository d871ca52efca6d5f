# How tests are registered, and the outside things that some of them need.

set(scripts "${CMAKE_CURRENT_LIST_DIR}/scripts")

find_program(KVSCOPE_VALGRIND valgrind)
if(NOT KVSCOPE_VALGRIND)
  set(lacking_valgrind "Valgrind is not installed")
endif()
if(NOT EXISTS "${KVSCOPE_MXNET_DIR}/libmxnet.so" OR NOT EXISTS "${KVSCOPE_MXNET_DIR}/include/mxnet/c_api.h")
  set(lacking_mxnet "KVSCOPE_MXNET_DIR ('${KVSCOPE_MXNET_DIR}') is not the mxnet folder of the MXNet 1.9.1 wheel")
endif()

# kvscope_test(NAME [NEEDS mpi|mxnet|valgrind] [TIMES n] [LABELS label...] COMMAND command...)
#
# The command runs in an empty directory of its own. If what it needs is lacking, the test fails.
# scripts/test runs a test labelled `both_transports` again on TCP, and one labelled `quick` under --quick.
function(kvscope_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "NEEDS;TIMES" "LABELS;COMMAND")
  if(NOT test_TIMES)
    set(test_TIMES 1)
  endif()
  if(lacking_${test_NEEDS})
    add_test(NAME ${name} COMMAND sh -c "echo \"$0\"; exit 1" "${lacking_${test_NEEDS}}")
  else()
    add_test(NAME ${name} COMMAND
      "${scripts}/in_empty_directory" "${CMAKE_CURRENT_BINARY_DIR}/runs/${name}" ${test_TIMES} ${test_COMMAND})
  endif()
  math(EXPR seconds "120 + 3 * ${test_TIMES}")
  set_tests_properties(${name} PROPERTIES TIMEOUT ${seconds} LABELS "${test_LABELS}")
endfunction()

# kvscope_job_test(NAME [NEEDS valgrind] [LABELS label...] SERVER command... WORKER command...)
#
# A job of two workers, and two servers that run a command of their own. It runs on both transports.
function(kvscope_job_test name)
  cmake_parse_arguments(PARSE_ARGV 1 job "" "" "LABELS;SERVER;WORKER")
  list(JOIN job_SERVER "' '" server)
  kvscope_test(${name} ${job_UNPARSED_ARGUMENTS} LABELS both_transports ${job_LABELS}
    COMMAND $<TARGET_FILE:kvscope::command> launch -n 2 -s 2 --server-cmd "'${server}'" -- ${job_WORKER})
endfunction()
