// The headers of TIM-VX 1.1.57 include ovxlib's, which an SDK does not install, for this type alone.
#pragma once

#include <cstdint>

using vsi_bool = int32_t;
constexpr vsi_bool FALSE = 0, TRUE = 1;
