// What each status means, for people.
#pragma once

#include "npuseal_types.h"

#pragma GCC visibility push(hidden)
namespace npuseal {

inline const char* describe(npuseal_status status) {
  switch (status) {
    case NPUSEAL_OK: return "success";
    case NPUSEAL_BAD_OPTIONS: return "expected options with a known mode";
    case NPUSEAL_NO_FOLDER: return "expected the folder that holds graph.nb";
    case NPUSEAL_NO_CALLBACK: return "this graph has no table, so the cpu and hybrid modes need a callback";
    case NPUSEAL_BAD_FRAME: return "expected one whole input frame, and room for exactly one output frame";
    case NPUSEAL_NOT_OPEN: return "this graph is not open";
    case NPUSEAL_BUSY: return "another call is using this handle";
    case NPUSEAL_TOO_MANY: return "this graph is open too many times, or the NPU has failed too many times";
    case NPUSEAL_NO_MEMORY: return "there is no memory for the NBG or an output";
    case NPUSEAL_CALLBACK_FAILED: return "the application's CPU path failed";
    case NPUSEAL_PATH_TOO_LONG: return "the path of graph.nb is too long";
    case NPUSEAL_NO_NBG: return "graph.nb cannot be opened; it belongs beside this file, or one folder up";
    case NPUSEAL_WRONG_NBG_SIZE: return "graph.nb is not the NBG that this program was built for: its size differs";
    case NPUSEAL_WRONG_NBG_HASH: return "graph.nb is not the NBG that this program was built for: its SHA-256 differs";
    case NPUSEAL_NO_DEVICE: return "the NPU's device node is missing; is its kernel module loaded?";
    case NPUSEAL_DEVICE_REFUSED: return "the NPU's device node cannot be opened; may this user read and write it?";
    case NPUSEAL_NO_GRAPH: return "the vendor's library did not create the graph and its tensors";
    case NPUSEAL_NBG_REFUSED: return "the driver refused the NBG; is it for this chip and this driver?";
    case NPUSEAL_INPUT_REFUSED: return "the driver refused an input";
    case NPUSEAL_RUN_FAILED: return "the NPU failed to run the graph";
    case NPUSEAL_NO_OUTPUT: return "the driver gave no output";
    case NPUSEAL_OVERRUN: return "a canary changed: the driver wrote outside an output buffer";
  }
  return "this is no status of this library";
}

}  // namespace npuseal
#pragma GCC visibility pop
