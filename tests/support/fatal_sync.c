/* Preloaded, it kills a process when it syncs a file, once there is a file `fatal` in its directory. */
#define _GNU_SOURCE
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int file) {
  if (access("fatal", F_OK) == 0) {
    raise(SIGKILL);
  }
  return (int)syscall(SYS_fsync, file);
}
