/* The OpenMP functions that oneDNN calls, for a team of one thread. A real runtime would fight the host's pool, and
 * under OMP_PROC_BIND it pins the process as it loads. A static oneDNN finds these hidden in the plugin. A shared one
 * gets them from a library of their own, under the names that cmake/private_onednn.sh gives to its calls. */
#ifdef SERIAL_LIBRARY
#define OPENMP(name) __attribute__((visibility("default"))) tenon_dnnl_##name
#else
#define OPENMP(name) name
#endif

void OPENMP(GOMP_parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
    (void)threads, (void)flags;
    body(data);
}

void OPENMP(GOMP_barrier)(void) {
}

void OPENMP(omp_set_num_threads)(int count) {
    (void)count;
}

int OPENMP(omp_get_max_threads)(void) {
    return 1;
}

int OPENMP(omp_get_num_threads)(void) {
    return 1;
}

int OPENMP(omp_get_thread_num)(void) {
    return 0;
}

int OPENMP(omp_in_parallel)(void) {
    return 0;
}
