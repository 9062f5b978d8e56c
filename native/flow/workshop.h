// What the owners and contributors of one member share in a round: the staged mean, the kernels and the buffers.
#pragma once

#include <deque>

#include "flow/throttle.h"

namespace p2pavg {

// Work on the chunks lo:hi.
struct Order {
  int32_t strip;
  int64_t lo, hi;
  Span<Byte> room;                  // where their mean is staged
  std::vector<Contribution> parts;  // to reduce; with none, this member's own part is encoded
};

class Kernels {
 public:
  virtual ~Kernels() = default;
  // Whether a call may wait for a device, or work through so much that the lanes would fall silent.
  virtual bool may_take_long() const = 0;
  // Returns where the result is: in the order's room, or for a part that needs no encoding, in its tensor.
  virtual const Byte* run(const Order& order) = 0;
};

// A run of chunks that one member owns. Batch i, which is encoded and reduced at once, is the chunks cuts[i]:cuts[i+1].
struct Strip {
  int32_t number;
  std::vector<int64_t> cuts, bounds;  // the bounds are the cuts as positions in the wire form

  int64_t batches() const { return static_cast<int64_t>(cuts.size()) - 1; }
  int64_t begin() const { return bounds.front(); }
  int64_t end() const { return bounds.back(); }
  double fraction(int64_t position) const { return static_cast<double>(position - begin()) / (end() - begin()); }
  int64_t batch_at(int64_t position) const {
    return std::upper_bound(bounds.begin(), bounds.end(), position) - bounds.begin() - 1;
  }
};

struct Workshop {
  Span<Byte> mean;
  Kernels& kernels;
  Loans loans;
  Throttle throttle;
  FrameBuffers buffers{};
  std::deque<Order> orders{};            // that may take long, for another thread than the one that advances the flow
  bool has_news = false;                 // for Python: a lane has broken, or the whole mean is staged
  std::atomic<int64_t> unstaged{0};      // strips
  std::atomic<double> vouched_until{0};  // when to stop telling others that this member is alive

  void on_strip_staged() { has_news |= --unstaged == 0; }

  // Returns where the result is, or null if it comes later.
  const Byte* work(const Strip& strip, int64_t batch, std::vector<Contribution> parts = {}) {
    const int64_t begin = strip.bounds[batch];
    const Span<Byte> room = {mean.data + begin, strip.bounds[batch + 1] - begin};
    Order order = {strip.number, strip.cuts[batch], strip.cuts[batch + 1], room, std::move(parts)};
    if (!kernels.may_take_long()) return kernels.run(order);
    orders.push_back(std::move(order));
    return nullptr;
  }
};

// A lane's end, or other work that goes on in small steps.
class Task {
 public:
  virtual ~Task() = default;
  // Moves at most one frame each way, or one batch. Returns whether another call, to any task, might now do more.
  virtual bool advance(double now) = 0;
  // When it has something to do, even if nothing else happens.
  virtual double deadline() const { return kNever; }
  virtual bool is_done() const { return false; }

  Wire* wire = nullptr;
  Throttle::Lane sending;
};

}  // namespace p2pavg
