/* The `tenon` command. */
#include "registry/cli/commands.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

static const char usage[] = "usage: tenon list [PLUGIN]              print each operator's schema\n"
                            "       tenon check [PLUGIN]             test a plugin against the rules of the ABI\n"
                            "       tenon bench [OPTION]... PROBLEM  time a problem, or several\n"
                            "With the Python package, where each has a --help of its own:\n"
                            "       tenon run [--report] -- COMMAND...    run an unedited program in Tenon\n"
                            "       tenon compare [OPTION]... MODEL.onnx  see whether a model gains, and agrees\n"
                            "\n"
                            "PLUGIN is a file; the default is Tenon's libtenon_cpu.so. A PROBLEM is like\n"
                            "  conv_transpose x=1x64x32x32:cl weight=64x32x4x4:const bias=32 stride=2 padding=1\n"
                            "\n"
                            "Options of bench:\n"
                            "  -t, --threads N       default: one for each CPU that the process may use\n"
                            "  -s, --seconds S       the time to spend on each problem; default 0.2\n"
                            "  -w, --weights-change  as in training: neither hash nor cache the weights\n"
                            "  -j, --json            print a JSON object for each problem\n"
                            "  -p, --plugin PLUGIN\n";

static int misuse(const char *rule, const char *word) {
    fprintf(stderr, "tenon: %s%s\n\n%s", rule, word, usage);
    return EXIT_USAGE;
}

/* Prints why, and returns NULL, if it cannot. */
static TenonRegistry *open_plugin(const char *path) {
    char message[PATH_MAX + 256] = "cannot allocate a registry", file[PATH_MAX];
    const TenonContext context = {.size = TENON_CONTEXT_SIZE, .message = message, .message_bytes = sizeof message};
    /* dlopen would look for a bare file name everywhere but here. */
    if (path && realpath(path, file)) path = file;
    TenonRegistry *registry = tenon_registry_create();
    if (registry && tenon_registry_open(registry, path, &context) == TENON_OK) return registry;
    fprintf(stderr, "tenon: %s\n", message);
    tenon_registry_destroy(registry);
    return NULL;
}

static int inspect(int (*command)(const TenonPlugin *), int argc, char **argv) {
    if (argc > 2) return misuse("only one plugin can be given; got also ", argv[2]);
    TenonRegistry *registry = open_plugin(argv[1]);
    const int status = registry ? command(tenon_registry_plugin(registry, 0)) : EXIT_FAILURE;
    tenon_registry_destroy(registry);
    return status;
}

/* Problems may be quoted or not. Each starts at an argument whose first word has no '='. */
static int bench_each(TenonRegistry *registry, char **words, const struct bench_options *options) {
    int status = EXIT_SUCCESS;
    while (*words) {
        char *text = NULL;
        size_t length;
        FILE *stream = open_memstream(&text, &length);
        if (!stream) return EXIT_FAILURE;
        fputs(*words++, stream);
        while (*words && (*words)[strcspn(*words, " =")] == '=') fprintf(stream, " %s", *words++);
        if (fclose(stream) != 0 || bench_problem(registry, text, options) != EXIT_SUCCESS) status = EXIT_FAILURE;
        free(text);
    }
    return status;
}

static bool read_number(const char *text, double least, double most, double *value) {
    char *end;
    *value = strtod(text, &end);
    return end != text && !*end && *value >= least && *value <= most;
}

static int bench(int argc, char **argv) {
    static const struct option long_options[] = {
        {"threads", required_argument, NULL, 't'},  {"seconds", required_argument, NULL, 's'},
        {"weights-change", no_argument, NULL, 'w'}, {"json", no_argument, NULL, 'j'},
        {"plugin", required_argument, NULL, 'p'},   {0}};
    double threads = (double)tenon_get_num_threads();
    struct bench_options options = {.seconds = 0.2};
    const char *path = NULL;
    opterr = 0;
    for (int letter; (letter = getopt_long(argc, argv, "t:s:wjp:", long_options, NULL)) != -1;) {
        if (letter == '?') return misuse("unknown option, or one without its value: ", argv[optind - 1]);
        if (letter == 't' && (!read_number(optarg, 1, 4096, &threads) || threads != (int)threads))
            return misuse("--threads must be a whole number from 1 to 4096, not ", optarg);
        if (letter == 's' && !read_number(optarg, 0, 3600, &options.seconds))
            return misuse("--seconds must be from 0 to 3600, not ", optarg);
        if (letter == 'w') options.weights_change = true;
        if (letter == 'j') options.json = true;
        if (letter == 'p') path = optarg;
    }
    if (optind == argc) return misuse("bench needs a problem", "");
    options.threads = (int64_t)threads;
    TenonRegistry *registry = open_plugin(path);
    const int status = registry ? bench_each(registry, argv + optind, &options) : EXIT_FAILURE;
    tenon_registry_destroy(registry);
    return status;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (argc < 2) return misuse("a command is needed", "");
    if (strcmp(argv[1], "run") == 0 || strcmp(argv[1], "compare") == 0)
        return misuse("only the Python package's tenon, or python -m tenon, has the command ", argv[1]);
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) return fputs(usage, stdout) == EOF;
    if (strcmp(argv[1], "--version") == 0) return puts("tenon " TENON_VERSION) == EOF;
    if (strcmp(argv[1], "list") == 0) return inspect(list_plugin, argc - 1, argv + 1);
    if (strcmp(argv[1], "check") == 0) return inspect(check_plugin, argc - 1, argv + 1);
    if (strcmp(argv[1], "bench") == 0) return bench(argc - 1, argv + 1);
    return misuse("there is no command ", argv[1]);
}
