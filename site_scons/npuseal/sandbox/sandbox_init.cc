// The first process in the sandbox. It adds what the sandbox has no option for, runs one program, and can
// hand back what that program left in /tmp.
//
//   sandbox_init bare|contained collect|pass CPU MEMORY PROCESSES FILE_SIZE FILE_COUNT DESCRIPTORS
//                [NAME=VALUE...] /PROGRAM [ARGUMENT...]
//
// `contained` says that a Docker engine has mounted /tmp and limited the processes, so no user namespace is made.
// With `collect`, standard output is a series of "SIZE NAME\0BYTES" records, the program's own standard
// output first. The exit status is the program's, or 128 plus its signal, or 125 if it could not be confined.
#include <fcntl.h>
#include <ftw.h>
#include <grp.h>
#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>

namespace {

constexpr unsigned kNobody = 65534;

// All that the pinned glibc, QEMU and the simulator call. Any other call kills the process.
constexpr unsigned kAllowed[] = {
    SYS_access,         SYS_alarm,           SYS_arch_prctl,      SYS_brk,           SYS_chdir,
    SYS_clock_getres,   SYS_clock_gettime,   SYS_clock_nanosleep, SYS_close,         SYS_dup,
    SYS_dup2,           SYS_dup3,            SYS_eventfd2,        SYS_execve,        SYS_exit,
    SYS_exit_group,     SYS_faccessat,       SYS_fcntl,           SYS_flock,         SYS_fstat,
    SYS_fstatfs,        SYS_futex,           SYS_getcwd,          SYS_getdents64,    SYS_getegid,
    SYS_geteuid,        SYS_getgid,          SYS_getpid,          SYS_getppid,       SYS_getrandom,
    SYS_getrusage,      SYS_gettid,          SYS_gettimeofday,    SYS_getuid,        SYS_kill,
    SYS_lseek,          SYS_lstat,           SYS_madvise,         SYS_membarrier,    SYS_memfd_create,
    SYS_mkdir,          SYS_mkdirat,         SYS_mmap,            SYS_mprotect,      SYS_mremap,
    SYS_munmap,         SYS_nanosleep,       SYS_newfstatat,      SYS_open,          SYS_openat,
    SYS_pipe2,          SYS_prctl,           SYS_pread64,         SYS_prlimit64,     SYS_read,
    SYS_readlink,       SYS_readlinkat,      SYS_restart_syscall, SYS_rt_sigaction,  SYS_rt_sigprocmask,
    SYS_rt_sigreturn,   SYS_rt_sigsuspend,   SYS_sched_getaffinity, SYS_sched_yield, SYS_set_robust_list,
    SYS_set_tid_address, SYS_setitimer,      SYS_stat,            SYS_statfs,        SYS_sysinfo,
    SYS_tgkill,         SYS_time,            SYS_uname,           SYS_unlink,        SYS_wait4,
    SYS_write,          SYS_writev,
};

void must(bool done, const char* step) {
  if (done) return;
  fprintf(stderr, "sandbox_init: %s: %s\n", step, strerror(errno));
  _exit(125);
}

void write_setting(const char* path, const char* format, unsigned value) {
  const int file = open(path, O_WRONLY);
  must(file >= 0 && dprintf(file, format, value) > 0 && close(file) == 0, path);
}

// The kernel exempts root from the process limit, and counts processes by user namespace. A tmpfs is the
// only thing that limits how many files there are.
void enter_own_namespace(unsigned long file_size, unsigned long file_count) {
  if (getuid() == 0) {
    // Our parent is root without capabilities, and its death signal reaches us only while our saved user is
    // root too. The namespace below has no root to go back to, and the program's execve forgets it.
    must(setgroups(0, nullptr) == 0 && setgid(kNobody) == 0 && setresuid(kNobody, kNobody, 0) == 0, "leaving root");
    prctl(PR_SET_DUMPABLE, 1);
  }
  must(unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0, "making a user namespace");
  write_setting("/proc/self/uid_map", "%1$u %1$u 1", kNobody);
  write_setting("/proc/self/setgroups", "deny", 0);
  write_setting("/proc/self/gid_map", "%1$u %1$u 1", kNobody);
  char options[96];
  snprintf(options, sizeof options, "size=%lu,nr_inodes=%lu,mode=700", 4 * file_size, file_count + 1);
  must(mount("tmpfs", "/tmp", "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, options) == 0, "mounting /tmp");
  __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  __user_cap_data_struct none[2] = {};
  must(syscall(SYS_capset, &header, none) == 0, "dropping capabilities");
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // changing user cleared it
}

// Engines differ, and may drop an option without a word.
void check_container(unsigned long file_size, unsigned long file_count) {
  struct statfs tmp;
  must(statfs("/tmp", &tmp) == 0, "reading /tmp");
  errno = ENOTSUP;
  must(getuid() == kNobody && getpid() == 1, "starting first, as nobody");
  must(tmp.f_blocks * tmp.f_bsize == 4 * file_size && tmp.f_files == file_count + 1, "limiting /tmp");
  must(access("/dev", X_OK) != 0 && access("/sys", X_OK) != 0, "closing /dev and /sys");
}

void limit(int resource, rlim_t soft, rlim_t grace = 0) {
  rlimit inherited;
  must(getrlimit(resource, &inherited) == 0, "reading a limit");
  const rlimit value = {soft, soft + grace};
  must(value.rlim_max > inherited.rlim_max || setrlimit(resource, &value) == 0, "setting a limit");
}

void filter_system_calls() {
  constexpr unsigned kNewNamespace = CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWIPC |
                                     CLONE_NEWUTS | CLONE_NEWCGROUP;
  sock_filter code[2 * std::size(kAllowed) + 10], *next = code;
  *next++ = BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch));
  *next++ = BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0);
  *next++ = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS);
  *next++ = BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr));
  for (unsigned call : kAllowed) {
    *next++ = BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1);
    *next++ = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
  }
  *next++ = BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 0, 3);
  *next++ = BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[0]));
  *next++ = BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, kNewNamespace, 1, 0);
  *next++ = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
  *next++ = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS);
  const sock_fprog program = {static_cast<unsigned short>(next - code), code};
  must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0,
       "installing the seccomp filter");
}

void emit(const char* name, int file) {
  const off_t size = lseek(file, 0, SEEK_END);
  must(size >= 0 && lseek(file, 0, SEEK_SET) == 0, name);
  printf("%ld %s%c", size, name, '\0');
  char chunk[1 << 16];
  for (ssize_t count; (count = read(file, chunk, sizeof chunk)) > 0;) fwrite(chunk, 1, count, stdout);
  close(file);
}

int emit_entry(const char* path, const struct stat* status, int, FTW*) {
  if (S_ISREG(status->st_mode)) emit(path, open(path, O_RDONLY));
  return 0;
}

}  // namespace

int main(int count, char** arguments) {
  must(count > 9, "too few arguments");
  const bool contained = strcmp(arguments[1], "contained") == 0, collect = strcmp(arguments[2], "collect") == 0;
  unsigned long numbers[6];
  for (int i = 0; i < 6; ++i) numbers[i] = strtoul(arguments[3 + i], nullptr, 10);
  const auto [cpu, memory, processes, file_size, file_count, descriptors] = numbers;
  char** command = arguments + 9;
  clearenv();  // an engine adds variables of its own
  while (command[1] && **command != '/') putenv(*command++);

  (contained ? check_container : enter_own_namespace)(file_size, file_count);
  prctl(PR_SET_DUMPABLE, 0);  // or the program could write our records through /proc/1/fd
  const int output = collect ? memfd_create("stdout", MFD_CLOEXEC) : STDOUT_FILENO;
  const pid_t program = fork();
  must(output >= 0 && program >= 0, "starting the program");
  if (program == 0) {
    must(dup2(output, STDOUT_FILENO) >= 0 && chdir("/tmp") == 0, "preparing the program");
    limit(RLIMIT_CORE, 0);
    limit(RLIMIT_CPU, cpu, 1);  // the grace turns a bare SIGKILL into SIGXCPU
    limit(RLIMIT_AS, memory);
    // We count too. In a container, so would every process of this user on the machine.
    if (!contained) limit(RLIMIT_NPROC, processes + 1);
    limit(RLIMIT_FSIZE, file_size);
    limit(RLIMIT_NOFILE, descriptors);
    filter_system_calls();
    execv(*command, command);
    must(false, *command);
  }

  int status = 0;
  while (wait(&status) != program) must(errno != ECHILD, "waiting");
  if (getpid() == 1) kill(-1, SIGKILL);  // what the program left running in our namespace
  while (wait(nullptr) > 0) continue;
  if (collect) {
    emit("stdout", output);
    must(nftw("/tmp", emit_entry, 8, FTW_PHYS) == 0 && fflush(stdout) == 0, "collecting the files");
  }
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}
