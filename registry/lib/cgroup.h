/* What its control groups let the process use. */
#ifndef TENON_CGROUP_H
#define TENON_CGROUP_H

/* The tightest limit of the process's control group and of those above it, in version 1 or 2; infinity if there is
 * none. `root` is put before /proc and /sys, and is "" outside tests. */
double cgroup_cpus(const char *root);
double cgroup_memory_bytes(const char *root);

#endif
