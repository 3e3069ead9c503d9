// The second bridge carries OpenVX calls, from openvx_guest.cc to openvx_server.cc. A reference crosses as the
// simulator's own pointer, which no program looks behind.
#pragma once

#include "openvx.h"
#include "wire.h"

namespace bridge {

// Stored images hold the guest, so these keep their numbers and their arguments.
enum class Function : uint32_t {
  kCreateContext,
  kCreateGraph,
  kCreateTensor,
  kImportKernel,
  kCreateNode,
  kGetStatus,
  kSetParameter,
  kVerifyGraph,
  kProcessGraph,
  kCopyPatch,
  kReleaseTensor,
  kReleaseNode,
  kReleaseKernel,
  kReleaseGraph,
  kReleaseContext,
};

}  // namespace bridge
