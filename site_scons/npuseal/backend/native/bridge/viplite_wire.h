// The third bridge carries whole frames, from viplite_guest.cc to viplite_server.cc.
#pragma once

#include "wire.h"

namespace bridge {

// Stored images hold the guest, so these keep their numbers and their arguments.
enum class Errand : uint32_t { kLoad, kRun, kUnload };

}  // namespace bridge
