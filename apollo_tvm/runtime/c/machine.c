/* What this machine offers: its instructions, and its cores. The compiler asks here too. */

#ifdef __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { YMM = 0x6, ZMM = 0xe6, APX = 1 << 19 }; /* the registers that the system must save, as XCR0 has them */
#define EXTENDED 0x80000001

/* LLVM's names first. Exports of format 1 use those of /proc/cpuinfo, without underscores. */
static const struct {
  const char* names;
  unsigned leaf, subleaf, place, bit, saved;
} extensions[] = {
  {"sse", 1, 0, EDX, bit_SSE}, {"sse2", 1, 0, EDX, bit_SSE2}, {"sse3 pni", 1, 0, ECX, bit_SSE3},
  {"ssse3", 1, 0, ECX, bit_SSSE3}, {"sse4.1 sse41", 1, 0, ECX, bit_SSE41}, {"sse4.2 sse42", 1, 0, ECX, bit_SSE42},
  {"popcnt", 1, 0, ECX, bit_POPCNT}, {"movbe", 1, 0, ECX, bit_MOVBE}, {"avx", 1, 0, ECX, bit_AVX, YMM},
  {"fma", 1, 0, ECX, bit_FMA, YMM}, {"f16c", 1, 0, ECX, bit_F16C, YMM}, {"avx2", 7, 0, EBX, bit_AVX2, YMM},
  {"bmi bmi1", 7, 0, EBX, bit_BMI}, {"bmi2", 7, 0, EBX, bit_BMI2}, {"adx", 7, 0, EBX, bit_ADX},
  {"gfni", 7, 0, ECX, bit_GFNI}, {"avx512f", 7, 0, EBX, bit_AVX512F, ZMM}, {"avx512dq", 7, 0, EBX, bit_AVX512DQ, ZMM},
  {"avx512cd", 7, 0, EBX, bit_AVX512CD, ZMM}, {"avx512bw", 7, 0, EBX, bit_AVX512BW, ZMM},
  {"avx512vl", 7, 0, EBX, bit_AVX512VL, ZMM}, {"avx512ifma", 7, 0, EBX, bit_AVX512IFMA, ZMM},
  {"avx512vbmi", 7, 0, ECX, bit_AVX512VBMI, ZMM}, {"avx512vbmi2", 7, 0, ECX, bit_AVX512VBMI2, ZMM},
  {"avx512vnni", 7, 0, ECX, bit_AVX512VNNI, ZMM}, {"avx512bitalg", 7, 0, ECX, bit_AVX512BITALG, ZMM},
  {"avx512vpopcntdq", 7, 0, ECX, bit_AVX512VPOPCNTDQ, ZMM}, {"avx512fp16", 7, 0, EDX, bit_AVX512FP16, ZMM},
  {"avx512vp2intersect", 7, 0, EDX, bit_AVX512VP2INTERSECT, ZMM}, {"avx512bf16", 7, 1, EAX, bit_AVX512BF16, ZMM},
  {"avxvnni", 7, 1, EAX, bit_AVXVNNI, YMM}, {"avxifma", 7, 1, EAX, bit_AVXIFMA, YMM},
  {"avxvnniint8", 7, 1, EDX, bit_AVXVNNIINT8, YMM}, {"avxvnniint16", 7, 1, EDX, bit_AVXVNNIINT16, YMM},
  {"avxneconvert", 7, 1, EDX, bit_AVXNECONVERT, YMM}, {"avx10.1 avx10.1-512", 7, 1, EDX, bit_AVX10, ZMM},
  {"avx10.2 avx10.2-512", 0x24, 0, EBX, 0xfe, ZMM}, /* the low byte is AVX10's version */
  {"egpr ndd push2pop2 ppx ccmp nf zu cf", 7, 1, EDX, bit_APXF, APX}, {"lzcnt abm", EXTENDED, 0, ECX, bit_ABM},
  {"sse4a", EXTENDED, 0, ECX, bit_SSE4a}, {"tbm", EXTENDED, 0, ECX, bit_TBM},
  {"xop", EXTENDED, 0, ECX, bit_XOP, YMM}, {"fma4", EXTENDED, 0, ECX, bit_FMA4, YMM},
};

static int is_present(int n) {
  unsigned words[4], saved = 0;
  if (__get_cpuid(1, words, words + 1, words + 2, words + 3) && words[ECX] & bit_OSXSAVE)
    __asm__("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return __get_cpuid_count(extensions[n].leaf, extensions[n].subleaf, words, words + 1, words + 2, words + 3) &&
         words[extensions[n].place] & extensions[n].bit && (saved & extensions[n].saved) == extensions[n].saved;
}
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>

static const struct {
  const char* names;
  unsigned long first, second;
} extensions[] = {
  {"fp-armv8 fp", HWCAP_FP}, {"neon asimd", HWCAP_ASIMD}, {"lse atomics", HWCAP_ATOMICS},
  {"fullfp16 asimdhp", HWCAP_ASIMDHP}, {"rdm asimdrdm", HWCAP_ASIMDRDM}, {"dotprod asimddp", HWCAP_ASIMDDP},
  {"fp16fml asimdfhm", HWCAP_ASIMDFHM}, {"i8mm", 0, HWCAP2_I8MM}, {"bf16", 0, HWCAP2_BF16}, {"sve", HWCAP_SVE},
  {"sve2", 0, HWCAP2_SVE2}, {"sve2p1", 0, HWCAP2_SVE2P1}, {"sve-bitperm sve2-bitperm", 0, HWCAP2_SVEBITPERM},
  {"sve-aes sve2-aes", 0, HWCAP2_SVEAES}, {"sve-sha3 sve2-sha3", 0, HWCAP2_SVESHA3},
  {"sve-sm4 sve2-sm4", 0, HWCAP2_SVESM4}, {"sve-b16b16", 0, HWCAP2_SVE_B16B16},
};

static int is_present(int n) {
  return getauxval(AT_HWCAP) & extensions[n].first || getauxval(AT_HWCAP2) & extensions[n].second;
}
#endif

static int has_word(const char* words, char separator, const char* word, size_t length) {
  for (const char* end; *words; words = end + !!*end)
    if ((end = strchrnul(words, separator)) - words == length && !memcmp(words, word, length)) return 1;
  return 0;
}

/* 1 if this CPU has the extension and the system lets us use it, 0 if not, and -1 for a name that is unknown. */
int apollo_has_extension(const char* name, int length) {
  for (int n = 0; n < sizeof extensions / sizeof *extensions; ++n)
    if (has_word(extensions[n].names, ' ', name, length)) return is_present(n);
  return -1;
}

/* Reads up to two numbers from a file, and returns how many there were. */
static int numbers_in(const char* folder, const char* name, long* first, long* second) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "re");
  int count = file ? fscanf(file, "%ld %ld", first, second) : 0;
  return file && fclose(file), count;
}

/* The least quota, in whole CPUs, of this process's control groups and those above them. A test gives a `root`. */
int apollo_quota(const char* root) {
  char line[PATH_MAX], folder[2 * PATH_MAX], *group;
  long least = INT_MAX, quota, period, unused;
  snprintf(folder, sizeof folder, "%s/proc/self/cgroup", root);
  FILE* groups = fopen(folder, "re");
  while (groups && fgets(line, sizeof line, groups) && strchr(line, ':') && (group = strstr(line, ":/"))) {
    *group++ = 0, group[strcspn(group, "\n")] = 0;
    const char* controllers = strchr(line, ':') + 1;
    if (*controllers && !has_word(controllers, ',', "cpu", 3)) continue;
    for (char* end = strchr(group, 0); end; end = strrchr(group, '/')) {
      *end = 0, snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root, *controllers ? "/cpu" : "", group);
      int is_set = *controllers ? numbers_in(folder, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                                      numbers_in(folder, "cpu.cfs_period_us", &period, &unused) == 1
                                : numbers_in(folder, "cpu.max", &quota, &period) == 2;
      if (is_set && quota > 0 && period > 0 && quota / period < least) least = quota / period;
    }
  }
  return groups && fclose(groups), least > 1 ? least : 1;
}

/* Lists one usable CPU of each physical core, since hyper-threads share the vector units. Returns how many. */
int apollo_list_cores(int cpus[CPU_SETSIZE]) {
  cpu_set_t usable, seen;
  int count = 0;
  CPU_ZERO(&seen);
  if (sched_getaffinity(0, sizeof usable, &usable)) memset(&usable, 255, sizeof usable);
  for (long cpu = 0, core, unused, end = sysconf(_SC_NPROCESSORS_CONF); cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &usable) || (cpu >= end && CPU_COUNT(&usable) == CPU_SETSIZE)) continue;
    char folder[64];
    snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%ld/topology", cpu);
    if (numbers_in(folder, "thread_siblings_list", &core, &unused) < 1) core = cpu;
    if (!CPU_ISSET(core, &seen)) CPU_SET(core, &seen), cpus[count++] = cpu;
  }
  return count;
}

/* More threads than the quota would be throttled. */
int apollo_cores(void) {
  int cpus[CPU_SETSIZE], cores = apollo_list_cores(cpus), quota = apollo_quota("");
  return cores < quota ? cores : quota;
}

int apollo_default_threads(void) {
  const char* setting = getenv("TVM_NUM_THREADS");
  return setting && atoi(setting) > 0 ? atoi(setting) : apollo_cores();
}
