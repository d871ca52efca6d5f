# Backends, the C++ wrapper and the installed package.

add_executable(backends adoption/any_backend.c adoption/registration.c ${support} support/runner.c)
add_executable(wrapper adoption/wrapper.cpp)
set_target_properties(wrapper PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF NO_SYSTEM_FROM_IMPORTED ON)
foreach(program backends wrapper)
  target_link_libraries(${program} PRIVATE kvscope::shared)
endforeach()

if(NOT TARGET kvscope_mpi)
  set(lacking_mpi "MPI is not installed")
endif()
# Shared memory between the ranks, and loopback for mpirun itself.
set(mpirun "${MPIEXEC_EXECUTABLE}" -n 2 --allow-run-as-root --oversubscribe --bind-to none
  --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1)
set(suite $<TARGET_FILE:backends> any_backend)

foreach(keys numbers names)
  foreach(type local TestStore)
    kvscope_test(backend.${type}.${keys} LABELS quick COMMAND env EXPECTED_WORKERS=1 ${suite} ${type} ${keys})
  endforeach()
  kvscope_test(backend.dist_sync.${keys} LABELS quick both_transports
    COMMAND env EXPECTED_WORKERS=2 ${job} ${suite} dist_sync ${keys})
  kvscope_test(backend.mpi.${keys} NEEDS mpi COMMAND env EXPECTED_WORKERS=2 ${mpirun} ${suite} MPI ${keys})
endforeach()
kvscope_test(backend.registration NEEDS valgrind COMMAND ${valgrind} $<TARGET_FILE:backends> registration)
kvscope_test(backend.same_accuracy NEEDS mpi
  COMMAND "${scripts}/same_accuracy" ${kvscope} $<TARGET_FILE:train_digits> ${mpirun})

kvscope_test(cxx.wrapper NEEDS valgrind COMMAND ${valgrind} $<TARGET_FILE:wrapper>)
kvscope_test(cxx.example NEEDS mpi COMMAND ${mpirun} $<TARGET_FILE:fit_line> mpi)
if(PROJECT_IS_TOP_LEVEL)
  kvscope_test(install COMMAND "${scripts}/check_install" "${PROJECT_BINARY_DIR}" "${PROJECT_SOURCE_DIR}")
endif()
