/* Take a file into memory that nobody can change, so that what later happens to the file does not matter.
 *
 * The copy is a sealed memfd. Processes of one user find each other's under /proc, and so share one copy.
 */

#define SEALS (F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW)
#define WORTH_SHARING (4 << 20)  /* bytes */
#define DESCRIPTORS_SEARCHED 512 /* in each process; a server's later ones are sockets */

static int64_t size_of(int file) { return lseek(file, 0, SEEK_END); }

static int is_sealed_copy(int copy, int file, int64_t size) {
  int seals = fcntl(copy, F_GET_SEALS);
  if (seals < 0 || (seals & SEALS) != SEALS || size_of(copy) != size) return 0;
  enum { PIECE = 1 << 17 };
  char* pieces = malloc(2 * PIECE);
  int64_t done = 0, got;
  while (pieces && (got = pread(file, pieces, PIECE, done)) > 0 && pread(copy, pieces + PIECE, got, done) == got &&
         !memcmp(pieces, pieces + PIECE, got))
    done += got;
  return free(pieces), done == size;
}

/* A name is only a hint: the seals and every byte are checked. */
static int find_copy(const char* name, int file, int64_t size) {
  char path[320], link[128], wanted[128];
  int found = -1, length = snprintf(wanted, sizeof wanted, "/memfd:%s (deleted)", name);
  DIR* processes = opendir("/proc");
  for (struct dirent *process, *entry; processes && found < 0 && (process = readdir(processes));) {
    snprintf(path, sizeof path, "/proc/%s/fd", process->d_name);
    DIR* entries = atoi(process->d_name) ? opendir(path) : 0;
    for (int n = 0; entries && found < 0 && n < DESCRIPTORS_SEARCHED && (entry = readdir(entries)); ++n) {
      if (readlinkat(dirfd(entries), entry->d_name, link, sizeof link) != length || memcmp(link, wanted, length)) continue;
      found = openat(dirfd(entries), entry->d_name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
      if (found >= 0 && !is_sealed_copy(found, file, size)) close(found), found = -1;
    }
    if (entries) closedir(entries);
  }
  return processes && closedir(processes), found;
}

/* Returns the copy's descriptor, or -1 with `errno` set. Others can share it for as long as that is open. */
int apollo_sealed_copy(int file) {
  char name[64];
  off_t size = size_of(file), done = 0, got = 0;
  snprintf(name, sizeof name, "apollo-tvm.%lld", (long long)size);
  int copy = size < WORTH_SHARING ? -1 : find_copy(name, file, size);
  if (copy >= 0 || (copy = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING)) < 0) return copy;
  while (done < size && (got = sendfile(copy, file, &done, size - done)) > 0) {
  }
  /* Workers that start together all find nothing at first, so each looks again before it seals its own. */
  int earlier = size < WORTH_SHARING || got < 0 ? -1 : find_copy(name, file, size);
  if (earlier >= 0 || got < 0 || fcntl(copy, F_ADD_SEALS, SEALS)) return close(copy), earlier;
  return copy;
}

/* Detects damage at the speed of memory, in four chains that each mix in every fourth word. */
uint64_t apollo_checksum(const char* bytes, size_t size) {
  uint64_t chains[4] = {size, 1, 2, 3}, words[4], total = 0;
  for (size_t at = 0; at < size; at += sizeof words) {
    if (size - at >= sizeof words) memcpy(words, bytes + at, sizeof words);
    else memset(words, 0, sizeof words), memcpy(words, bytes + at, size - at);
#pragma unroll
    for (int n = 0; n < 4; ++n) chains[n] = __builtin_rotateleft64((chains[n] + words[n]) * 0x9e3779b97f4a7c15, 29);
  }
  for (int n = 0; n < 4; ++n) total = total * 0x100000001b3 + chains[n];
  return total;
}
