/* ASan replaces these with functions that do nothing. Loaded ahead of it, this puts them back. */

#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

int mlock(const void *start, size_t size) { return syscall(SYS_mlock, start, size); }

int munlock(const void *start, size_t size) { return syscall(SYS_munlock, start, size); }
