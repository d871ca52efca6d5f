/* Preloaded, it kills a process after its next write at an offset, once it has set FATAL_WRITE. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pwrite64(int file, const void *bytes, size_t len, off64_t offset) {
  ssize_t written = syscall(SYS_pwrite64, file, bytes, len, offset);
  if (getenv("FATAL_WRITE")) {
    raise(SIGKILL);
  }
  return written;
}
