// XLA cannot see through a kernel, so one that does nothing can hold a value, or hold it back.
#include "call.h"

namespace funnet {

// The output is the first input. The others are never read, but XLA must compute them first.
FUNNET_KERNEL(barrier) {
  require(call.array(Role::kInput, 0).data == call.array(Role::kOutput, 0).data,
          "it must be called in place");
}

}  // namespace funnet
