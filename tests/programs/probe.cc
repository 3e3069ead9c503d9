// Tries one thing and prints what came of it: "ok", what it found, or the reason that it failed.
//
//   probe ACTION ARGUMENT
#include <arpa/inet.h>
#include <dirent.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <string>

namespace {

void must(bool done) {
  if (done) return;
  puts(strerror(errno));
  exit(1);
}

void fill(const std::string& path, long size) {
  FILE* file = fopen(path.c_str(), "w");
  const std::string bytes(size, 'x');
  must(file && fwrite(bytes.data(), 1, size, file) == bytes.size() && fclose(file) == 0);
}

void start_sleepers(long count) {
  while (count-- > 0) {
    const pid_t child = fork();
    must(child >= 0);
    if (child == 0) _exit(sleep(60));
  }
}

void connect_to_loopback(long port) {
  const sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  must(connect(socket(AF_INET, SOCK_STREAM, 0), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
}

bool attempt(const std::string& action, const char* argument) {
  const long n = atol(argument);
  if (action == "spin") {
    while (clock() < n * (CLOCKS_PER_SEC / 1000)) continue;
  } else if (action == "allocate") {
    must(mmap(nullptr, n << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
  } else if (action == "fork") {
    start_sleepers(n);
  } else if (action == "grow") {
    fill("file", n);
  } else if (action == "create" || action == "hoard") {
    for (long i = 0; i < n; ++i) fill(std::to_string(i), action == "hoard" ? 1 << 20 : 1);
  } else if (action == "open") {
    for (long i = 0; i < n; ++i) must(dup(STDIN_FILENO) >= 0);
  } else if (action == "sleep") {
    start_sleepers(2);
    fputs("asleep\n", stderr);
    sleep(n);
  } else if (action == "connect") {
    connect_to_loopback(n);
  } else if (action == "write") {
    fill(argument, 1);
  } else {
    return false;
  }
  return true;
}

void show(const std::string& action, const char* path) {
  char text[1 << 14];
  if (action == "list") {
    DIR* folder = opendir(path);
    must(folder);
    while (const dirent* entry = readdir(folder)) puts(entry->d_name);
  } else if (action == "echo") {
    for (ssize_t size; (size = read(STDIN_FILENO, text, sizeof text)) > 0;) must(write(STDOUT_FILENO, text, size) > 0);
  } else if (action == "link") {
    const ssize_t size = readlink(path, text, sizeof text);
    must(size >= 0);
    fwrite(text, 1, size, stdout);
  } else {
    FILE* file = fopen(path, "r");
    must(file);
    fwrite(text, 1, fread(text, 1, sizeof text, file), stdout);
  }
}

}  // namespace

int main(int, char** arguments) {
  if (attempt(arguments[1], arguments[2])) {
    puts("ok");
  } else {
    show(arguments[1], arguments[2]);
  }
}
