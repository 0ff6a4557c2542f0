/* Hides AVX-512 from the libraries that have no switch for it. The kernel can make CPUID fault in one process, and the
 * handler then answers in its place. */
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { EXTENDED_FEATURES = 7 };
static const unsigned char cpuid_opcode[] = {0x0F, 0xA2};

static bool allow_cpuid(bool allowed) {
    return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed) == 0;
}

static void answer(int signal_number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const void *instruction = (const void *)registers[REG_RIP]; // NOLINT(performance-no-int-to-ptr)
    if (info->si_code != SI_KERNEL || memcmp(instruction, cpuid_opcode, sizeof cpuid_opcode) != 0) {
        (void)signal(signal_number, SIG_DFL); /* a real fault, which now happens again */
        return;
    }
    const unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
    unsigned a, b, c, d;
    allow_cpuid(true);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(false);
    if (leaf == EXTENDED_FEATURES && subleaf == 0) {
        b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
        c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG | bit_AVX512VPOPCNTDQ);
    }
    registers[REG_RAX] = a;
    registers[REG_RBX] = b;
    registers[REG_RCX] = c;
    registers[REG_RDX] = d;
    registers[REG_RIP] += sizeof cpuid_opcode;
}

/* Holds for the calling thread, and the threads and forks that it starts. Returns 0 if the CPU cannot do it. */
__attribute__((visibility("default"))) int hide_avx512(void) {
    if (!__builtin_cpu_supports("avx512f")) return 1;
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
    return allow_cpuid(false);
}
