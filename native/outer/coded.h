// One tensor of a staged mean, which is decoded a block at a time where it is needed, and is never whole in memory.
#pragma once

#include "kernels/variants.h"
#include "layout.h"

namespace p2pavg {

struct Coded {
  Segment segment;
  const Byte* wire;  // of the whole layout

  // The values where they lie, if the wire has them as they are.
  const Byte* verbatim() const { return segment.format == segment.dtype ? wire + segment.wire.begin : nullptr; }

  // Writes the block that begins at the value `first`, and returns how many values it has.
  int decode(Kernel kernel, int64_t first, Byte* into) const {
    const auto count = static_cast<int16_t>(std::min<int64_t>(kBlockValues, segment.values - first));
    const int64_t offset = segment.wire.begin + first / segment.atom_values() * segment.atom_bytes();
    const View view = {into, count * value_bytes(segment.dtype), 0, 0, 0, 0};
    const Part part = {wire, 1};
    const Block block = {0, offset, 0, count, segment.dtype, segment.format};
    kernel({Op::kApply, {&view, nullptr, nullptr}, &part, 1, 1, nullptr}, &block, 1);
    return count;
  }
};

}  // namespace p2pavg
