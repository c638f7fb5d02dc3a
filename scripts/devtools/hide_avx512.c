/* Preloaded, this makes `cpuid` deny AVX-512 and all that came after it, so every library picks its AVX2 code.

Linux turns the instruction into a fault, in this thread and those that it starts, and the handler answers it. */

#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t* fault, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  const unsigned char* code = (const unsigned char*)registers[REG_RIP];
  if (fault->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
    ssignal(number, SIG_DFL);
    raise(number);
    return;
  }
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && subleaf == 0) {
    b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
    c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG | bit_AVX512VPOPCNTDQ | bit_GFNI);
    d &= ~(bit_AVX512VP2INTERSECT | bit_AVX512FP16 | bit_AMXBF16 | bit_AMXTILE | bit_AMXINT8);
  } else if (leaf == 7) {
    a = b = c = d = 0; /* AVX-VNNI, AVX10 and their like */
  }
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

/* TVM would replace the handler. In glibc, `ssignal` is another name of the function that this one hides. */
sighandler_t signal(int number, sighandler_t handler) {
  return number == SIGSEGV ? SIG_DFL : ssignal(number, handler);
}

__attribute__((constructor)) static void start(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);
  if (allow_cpuid(0)) {
    perror("this CPU or kernel cannot trap cpuid");
    _exit(1);
  }
}
