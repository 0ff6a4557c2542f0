/* tenon check: tests a plugin's table, and each of its samples against the rules. Plugin code runs in child
 * processes, so that a crash or a hang is reported as a broken rule too. */
#include "registry/cli/commands.h"
#include "registry/cli/rules.h"
#include "registry/lib/schema.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SECONDS_FOR_A_RULE = 120 };

/* Shared with the child. Both processes have the rules' texts at the same addresses. */
struct verdict {
    const char *rule; /* being tested; NULL once all have held */
    char detail[512];
};

static bool report(const char *subject, const char *rule, const char *detail) {
    printf("FAILED  %s\n        rule: %s\n", subject, rule);
    if (*detail) printf("        %s\n", detail);
    return false;
}

static const char *args_fault(const TenonArgSpec *specs, size_t count, size_t input_count) {
    for (size_t i = 0; i < count; i++) {
        if (!specs[i].name || !*specs[i].name || !specs[i].doc) return "every argument has a name and a doc";
        if (i < schema_fixed_count(specs, count) && (specs[i].flags & TENON_SPEC_REPEATED))
            return "repeated arguments come last";
        if (specs[i].in_place < 0 || (size_t)specs[i].in_place > input_count)
            return "in_place is 0, or on an output 1 + the index of an input";
    }
    return NULL;
}

static const char *name_in_schema(const TenonOperator *op, size_t index) {
    if (index < op->input_count) return op->inputs[index].name;
    index -= op->input_count;
    return index < op->output_count ? op->outputs[index].name : op->attrs[index - op->output_count].value.name;
}

/* The rule that an operator's record breaks, or NULL. libtenon has checked what it needs itself. */
static const char *record_fault(const TenonPlugin *plugin, size_t index) {
    const TenonOperator *op = plugin->operators[index];
    for (size_t i = 0; i < index; i++)
        if (strcmp(plugin->operators[i]->name, op->name) == 0 && plugin->operators[i]->device_type == op->device_type)
            return "no two operators have the same name and device";
    if (op->version == 0 || !op->doc) return "an operator has a doc, and a version from 1";
    const char *fault = args_fault(op->inputs, op->input_count, 0);
    if (!fault) fault = args_fault(op->outputs, op->output_count, op->input_count);
    if (fault) return fault;
    for (const TenonAttrSpec *spec = op->attrs; spec < op->attrs + op->attr_count; spec++)
        if (!spec->value.name || !spec->doc || spec->value.type == 0 || (spec->value.count && !spec->value.values))
            return "every attribute has a name, a doc, a type and the values that it counts";
    for (size_t i = 0; i < op->input_count + op->output_count + op->attr_count; i++)
        for (size_t j = 0; j < i; j++)
            if (strcmp(name_in_schema(op, i), name_in_schema(op, j)) == 0) return "the names in a schema are distinct";
    for (size_t i = 0; i < op->sample_count; i++)
        if (!op->samples[i] || strcspn(op->samples[i], " ") != strlen(op->name) ||
            strncmp(op->samples[i], op->name, strlen(op->name)) != 0)
            return "a sample starts with its operator's name";
    return op->sample_count == 0 ? "an operator has a sample" : NULL;
}

static bool refuses_other_majors(struct trial *trial) {
    void *library = dlopen(trial->text, RTLD_NOW | RTLD_NOLOAD);
    const TenonGetPlugin get = library ? (TenonGetPlugin)dlsym(library, "tenon_get_plugin") : NULL;
    if (!get) return BROKEN(trial, "cannot find tenon_get_plugin in %s", trial->text);
    if (get(TENON_ABI_MAJOR + 1, 0) || get(TENON_ABI_MAJOR - 1, 0)) return BROKEN(trial, "it serves another major");
    return get(TENON_ABI_MAJOR, TENON_ABI_MINOR + 1) || BROKEN(trial, "it refuses a later minor version");
}

static const struct rule table_rules[] = {
    {"tenon_get_plugin returns NULL for another major version, and only then", refuses_other_majors}, {0}};

static bool infers(struct trial *trial) {
    return problem_parse(&trial->problem, trial->plugin, trial->text) == TENON_OK &&
           problem_infer(&trial->problem) == TENON_OK;
}

static const struct rule device_rules[] = {{"infer accepts a sample", infers}, {0}};

static void apply_rules(const struct rule *const *lists, struct trial *trial, struct verdict *verdict) {
    for (; *lists; lists++) {
        for (const struct rule *rule = *lists; rule->text; rule++) {
            verdict->rule = rule->text;
            alarm(SECONDS_FOR_A_RULE);
            if (rule->holds(trial)) continue;
            snprintf(verdict->detail, sizeof verdict->detail, "%s", trial->problem.message);
            return;
        }
    }
    verdict->rule = NULL;
}

/* Returns the child's wait status, or -1. */
static int try_in_child(const struct rule *const *lists, struct trial *trial, struct verdict *verdict, FILE *printed) {
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        dup2(fileno(printed), STDOUT_FILENO);
        dup2(fileno(printed), STDERR_FILENO);
        apply_rules(lists, trial, verdict);
        trial_free(trial);
        exit(EXIT_SUCCESS);
    }
    int status;
    return child > 0 && waitpid(child, &status, 0) == child ? status : -1;
}

/* Copies what the child printed, and returns whether there was anything. */
static bool relay(FILE *printed) {
    rewind(printed);
    char text[4096];
    size_t total = 0;
    for (size_t bytes; (bytes = fread(text, 1, sizeof text, printed)) > 0; total += bytes)
        fwrite(text, 1, bytes, stderr);
    return total > 0;
}

static bool passes(const TenonPlugin *plugin, const char *text, const struct rule *const *lists) {
    struct trial trial = {.plugin = plugin, .text = text};
    static struct verdict *verdict;
    if (!verdict) verdict = mmap(NULL, sizeof *verdict, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    FILE *printed = verdict == MAP_FAILED ? NULL : fdopen(memfd_create("printed", 0), "r");
    if (!printed) return report(text, "none: the check lacks memory or files", "");
    *verdict = (struct verdict){.rule = "none: the check cannot start a process"};
    const int status = try_in_child(lists, &trial, verdict, printed);
    const bool spoke = relay(printed);
    fclose(printed);
    if (status != -1 && WIFSIGNALED(status))
        snprintf(verdict->detail, sizeof verdict->detail, "the process %s: %s",
                 WTERMSIG(status) == SIGALRM ? "hung" : "died", strsignal(WTERMSIG(status)));
    if (verdict->rule) return report(text, verdict->rule, *verdict->detail ? verdict->detail : "no reason was given");
    if (status != 0) return report(text, "the process exits cleanly", verdict->detail);
    return !spoke || getenv("TENON_VERBOSE") || report(text, "a plugin prints nothing unasked", "");
}

static bool check_operator(const TenonPlugin *plugin, size_t index) {
    static const struct rule *const on_cpu[] = {result_rules, refusal_rules, NULL}, *const elsewhere[] = {device_rules,
                                                                                                          NULL};
    const TenonOperator *op = plugin->operators[index];
    const char *fault = record_fault(plugin, index);
    if (fault) return report(op->name, fault, "");
    TenonPlugin alone = *plugin; /* so that a sample cannot reach a namesake on another device */
    alone.operators += index;
    alone.operator_count = 1;
    bool passed = true;
    for (size_t i = 0; i < op->sample_count; i++)
        passed &= passes(&alone, op->samples[i], op->device_type == kDLCPU ? on_cpu : elsewhere);
    if (passed)
        printf("ok      %s: %zu sample%s%s\n", op->name, op->sample_count, op->sample_count == 1 ? "" : "s",
               op->device_type == kDLCPU ? "" : ", inferred but not run, since it is not for the CPU");
    return passed;
}

int check_plugin(const TenonPlugin *plugin) {
    /* The table itself may be on the heap, but a function lies in the plugin's file. */
    Dl_info file;
    bool passed = plugin->operator_count > 0 || report(plugin->name, "a plugin has an operator", "");
    if (passed && dladdr((void *)plugin->operators[0]->run, &file))
        passed = passes(plugin, file.dli_fname, (const struct rule *const[]){table_rules, NULL});
    for (size_t i = 0; i < plugin->operator_count; i++) passed &= check_operator(plugin, i);
    printf("%s %s %s\n", plugin->name, plugin->version, passed ? "passes" : "fails");
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
