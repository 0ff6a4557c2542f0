#include "registry/lib/cgroup.h"

#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A file's first or second number. "No limit" is a missing file, "max" or -1, and is returned as infinity. */
static double read_number(const char *folder, const char *name, bool second) {
    char path[PATH_MAX + 32], text[64] = "", *end;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return INFINITY;
    if (!fgets(text, sizeof text, file)) *text = '\0';
    fclose(file);
    long long number = strtoll(text, &end, 10);
    if (second) number = strtoll(end, NULL, 10);
    return number > 0 ? (double)number : INFINITY;
}

static double cpus_in(const char *folder) {
    double quota = read_number(folder, "cpu.max", false);
    if (isfinite(quota)) return quota / read_number(folder, "cpu.max", true);
    quota = read_number(folder, "cpu.cfs_quota_us", false);
    return isfinite(quota) ? quota / read_number(folder, "cpu.cfs_period_us", false) : quota;
}

static double memory_in(const char *folder) {
    return fmin(read_number(folder, "memory.max", false), read_number(folder, "memory.limit_in_bytes", false));
}

static bool lists(char *controllers, const char *wanted) {
    for (const char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, wanted) == 0) return true;
    return false;
}

/* A line of /proc/self/cgroup is "id:controllers:group", with no controllers in version 2. In a container the group may
 * be named as the host knows it and mounted at the top, where the walk upwards ends. */
static double tightest(const char *root, const char *controller, double (*limit_in)(const char *folder)) {
    char line[PATH_MAX], folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(folder, "re");
    if (!groups) return INFINITY;
    double least = INFINITY;
    while (fgets(line, sizeof line, groups)) {
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !lists(controllers, controller))) continue;
        const char *mount = *controllers ? controller : "";
        for (int length = (int)strcspn(group, "\n"); length >= 0; length--) {
            if (group[length] != '/' && group[length] != '\n') continue;
            snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%.*s", root, mount, length, group);
            least = fmin(least, limit_in(folder));
        }
    }
    fclose(groups);
    return least;
}

double cgroup_cpus(const char *root) {
    return tightest(root, "cpu", cpus_in);
}

double cgroup_memory_bytes(const char *root) {
    return tightest(root, "memory", memory_in);
}
