// How a list of tensors maps to wire bytes and to chunks. It depends on sizes and formats alone, never on a device.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/job.h"

namespace p2pavg {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// One tensor on the wire. An atom is the least that can be decoded by itself: a value, or a block with its header.
struct Segment {
  int64_t values;
  Format dtype, format;
  Range wire{};

  int header() const { return header_bytes(dtype, format); }
  int64_t atom_values() const { return header() ? kBlockValues : 1; }
  int64_t atom_bytes() const { return header() + body_bytes(format, atom_values()); }
  int64_t value_at(int64_t offset) const {
    return offset == wire.end ? values : (offset - wire.begin) / atom_bytes() * atom_values();
  }
};

class Layout {
 public:
  // A chunk_bytes of 0 picks one from the total size.
  Layout(std::vector<Segment> segments, int64_t chunk_bytes);

  const std::vector<Segment>& segments() const { return segments_; }
  const std::vector<int64_t>& offsets() const { return offsets_; }
  int64_t chunk_bytes() const { return chunk_bytes_; }
  Range whole() const { return {0, offsets_.back()}; }
  Range chunks(int64_t lo, int64_t hi) const;
  // That tensor and all behind it.
  Range from(size_t tensor) const {
    return {tensor < segments_.size() ? segments_[tensor].wire.begin : offsets_.back(), offsets_.back()};
  }

  // Calls visit(tensor, piece) for each tensor's piece of a range of chunks.
  template <class F>
  void each_piece(Range range, F visit) const {
    auto segment = std::partition_point(segments_.begin(), segments_.end(),
                                        [&](const Segment& s) { return s.wire.end <= range.begin; });
    for (; segment != segments_.end() && segment->wire.begin < range.end; ++segment) {
      const Range piece = {std::max(range.begin, segment->wire.begin), std::min(range.end, segment->wire.end)};
      if (piece.size() > 0) visit(static_cast<int32_t>(segment - segments_.begin()), piece);
    }
  }

  // Calls visit(block) for each block of a piece, with wire offsets counted from `origin`.
  template <class F>
  void each_block(int32_t tensor, Range piece, int64_t origin, F visit) const {
    const Segment& segment = segments_[tensor];
    const int64_t end = segment.value_at(piece.end);
    Block block = {segment.value_at(piece.begin), piece.begin - origin, tensor, 0, segment.dtype, segment.format};
    while (block.first < end) {
      block.count = static_cast<int16_t>(std::min<int64_t>(kBlockValues, end - block.first));
      visit(block);
      block.first += block.count;
      block.wire += block.wire_bytes();
    }
  }

 private:
  void cut_chunks();

  std::vector<Segment> segments_;
  int64_t chunk_bytes_;
  std::vector<int64_t> offsets_;
};

}  // namespace p2pavg
