// Preloaded into toolgate, this watches and stalls its spool files. TEST_DISK names a folder, in which
// `synced` gets a copy of the file at each sync, and writes and syncs wait for as long as `stalled` exists.
// With `stalled-sync`, only syncs wait.
#define _GNU_SOURCE
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_spool(int fd) {
    char link[64];
    char path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".spool") != NULL;
}

static void wait_while_exists(const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("TEST_DISK"), name);
    while (access(path, F_OK) == 0) {
        usleep(10000);
    }
}

static void copy_as_synced(int fd) {
    char path[PATH_MAX];
    char bytes[4096];
    snprintf(path, sizeof path, "%s/synced", getenv("TEST_DISK"));
    FILE *copy = fopen(path, "w");
    ssize_t count;
    for (off_t offset = 0; (count = pread(fd, bytes, sizeof bytes, offset)) > 0; offset += count) {
        fwrite(bytes, 1, count, copy);
    }
    fclose(copy);
}

ssize_t pwrite64(int fd, const void *bytes, size_t count, off64_t offset) {
    if (is_spool(fd)) {
        wait_while_exists("stalled");
    }
    return syscall(SYS_pwrite64, fd, bytes, count, offset);
}

int fdatasync(int fd) {
    if (is_spool(fd)) {
        wait_while_exists("stalled");
        wait_while_exists("stalled-sync");
        copy_as_synced(fd);
    }
    return syscall(SYS_fdatasync, fd);
}
