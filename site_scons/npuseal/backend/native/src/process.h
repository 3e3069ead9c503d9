// What the two programs share, and an application's library must not have.
#pragma once

#include <cstddef>

#pragma GCC visibility push(hidden)
namespace npuseal {

// Says why on standard error. Like success, it ends in _exit: a driver may hang in its destructors.
[[noreturn]] void fail(const char* reason);
[[noreturn]] void usage(const char* arguments);

void die_with_parent();
void arm_watchdog();
void disarm_watchdog();
void write_all(int descriptor, const void* data, size_t size);

}  // namespace npuseal
#pragma GCC visibility pop
