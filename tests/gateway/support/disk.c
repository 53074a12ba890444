// Preloaded into toolgate, this watches and stalls its spool files. TEST_DISK names a folder, in which
// `synced` gets the length of the file at each sync, and writes and syncs wait for as long as `stalled` exists.
#define _GNU_SOURCE
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_spool(int fd) {
    char link[64];
    char path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".spool") != NULL;
}

static void wait_while_stalled(void) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/stalled", getenv("TEST_DISK"));
    while (access(path, F_OK) == 0) {
        usleep(10000);
    }
}

static void note_synced(off_t length) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/synced", getenv("TEST_DISK"));
    FILE *file = fopen(path, "a");
    fprintf(file, "%lld\n", (long long)length);
    fclose(file);
}

ssize_t pwrite64(int fd, const void *bytes, size_t count, off64_t offset) {
    if (is_spool(fd)) {
        wait_while_stalled();
    }
    return syscall(SYS_pwrite64, fd, bytes, count, offset);
}

int fdatasync(int fd) {
    struct stat before;
    if (!is_spool(fd) || fstat(fd, &before) != 0) {
        return syscall(SYS_fdatasync, fd);
    }
    wait_while_stalled();
    int status = syscall(SYS_fdatasync, fd);
    if (status == 0) {
        note_synced(before.st_size);
    }
    return status;
}
