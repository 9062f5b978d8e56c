// What the two passes over a fragment's values are told, and their CPU builds. Every array is dense.
#pragma once

#include "kernels/job.h"

namespace p2pavg {

// update = start - launched, where start is `shared` as a model of that dtype holds it. `update` may be `launched`.
struct Difference {
  const Byte *shared, *launched;
  Byte* update;
  int64_t count;
  Format dtype;  // the model's. The arrays are fp64 for an fp64 model, and otherwise fp32
};

struct Measures {
  double squares;   // of the update. Their sum is not finite if a value isn't, or if those of fp64 overflow
  uint64_t digest;  // of the shared values. It tells accidents apart
};

// As in torch.optim.SGD.
struct SgdSettings {
  double lr, momentum, dampening, weight_decay;
  bool nesterov, maximize;
};

struct SgdStep {
  const Byte *values, *gradient;
  const Byte* buffer;  // the momentum so far. Null in the first step, and without momentum
  Byte* new_values;    // may be `values`
  Byte* new_buffer;    // may be `buffer`, or null. Without momentum it gets the gradient
  int64_t count;
  Format dtype;  // fp32 or fp64
  SgdSettings settings;
};

struct OuterKernels {
  Measures (*subtract)(const Difference& job);
  void (*step)(const SgdStep& job);
};

extern const OuterKernels kPortableOuter, kAvx2Outer;  // the second only if P2PAVG_HAVE_AVX2

}  // namespace p2pavg
