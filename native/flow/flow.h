// The bytes of one member's round: its parts out, its strips reduced, and the means in.
//
// This is a state machine with no thread, clock or wait of its own. The pump drives it on real sockets, and trio's
// tasks drive the same code in the simulator. Python opens the lanes, replaces those that break, and judges silence.
#pragma once

#include <functional>
#include <map>
#include <tuple>

#include "flow/contributor.h"
#include "flow/owner.h"

namespace p2pavg {

struct Assignment {
  int32_t seat;                 // this member's
  std::vector<double> weights;  // by seat
  // The strips in which this member has a part to play: each one's number, owner and cuts.
  std::vector<std::tuple<int32_t, int32_t, std::vector<int64_t>>> strips;
  int64_t frame_bytes, window_bytes;
  double keepalive;
  Pace pace;
  std::string round_id;
};

class Flow {
 public:
  // `offsets` are the chunks' bounds in `mean`. `allocate` is called once, for all windows and buffers.
  Flow(const Assignment& given, const std::vector<int64_t>& offsets, Span<Byte> mean, Kernels& kernels,
       const std::function<Byte*(int64_t)>& allocate)
      : shop_{mean, kernels, Loans(given.round_id), {given.pace.uplink, kHoldsOnLongLinks * given.pace.hold}},
        pace_(given.pace),
        frame_bytes_(given.frame_bytes) {
    if (offsets.back() != mean.size) throw std::invalid_argument("the staging buffer has another size than the layout");
    shop_.unstaged = given.strips.size();
    int64_t lanes = 0, longest = kLoanSize;
    for (const auto& [number, seat, cuts] : given.strips) {
      Strip strip = make_strip(number, cuts, offsets);
      longest = std::max(longest, strip.end() - strip.begin());
      if (seat == given.seat) {
        Owner& owner = owners_
                           .try_emplace(number, shop_, std::move(strip), seat, given.weights, frame_bytes_,
                                        given.window_bytes, given.keepalive)
                           .first->second;
        tasks_.push_back(&owner);
        for (int32_t each = 0; each < static_cast<int32_t>(given.weights.size()); ++each) {
          if (each != seat) ends_.push_back(&owner.guest(each)), ++lanes;
        }
      } else {
        parts_.bytes += strip.end() - strip.begin();
        Contributor& contributor =
            contributors_.try_emplace(number, shop_, pace_, parts_, std::move(strip)).first->second;
        parts_.contributors.push_back(&contributor);
        ends_.push_back(&contributor), ++lanes;
      }
    }
    place_memory(2 * lanes, std::min(longest, std::max(frame_bytes_, kLoanSize)) + kFrameOverhead, allocate);
  }

  Flow(const Flow&) = delete;

  Owner& owner(int32_t strip) { return owners_.at(strip); }
  Contributor& contributor(int32_t strip) { return contributors_.at(strip); }
  int64_t staged(int32_t strip) { return owners_.count(strip) ? owner(strip).staged() : contributor(strip).staged(); }

  // Gives a lane to the end for `strip` whose other end is `seat`. What it sends goes on from `position`.
  void attach(Wire& wire, int32_t strip, int32_t seat, int64_t position, int64_t frame_bytes, bool lend, double now) {
    if (frame_bytes <= 0) throw std::invalid_argument("a frame must hold something");
    frame_bytes = std::min(frame_bytes, frame_bytes_);
    const bool owns = owners_.count(strip);
    Task& end = owns ? static_cast<Task&>(owner(strip).guest(seat)) : contributor(strip);
    if (end.wire) throw std::invalid_argument("that end has a lane already");
    if (owns) {
      owner(strip).guest(seat).resume(position, frame_bytes, lend, now);
    } else {
      contributor(strip).resume(position, frame_bytes, lend);
    }
    wire.begin(shop_.buffers, shop_.loans);
    end.wire = &wire;
    shop_.throttle.add(end.sending, wire);
  }

  void detach(const Wire& wire) {
    for (Task* end : ends_) {
      if (end->wire == &wire) release(*end, Ending::kLost, "closed at this end");
    }
  }

  // After this, what was lent may change.
  void stop() {
    for (Task* end : ends_) {
      if (end->wire) detach(*end->wire);
    }
    shop_.loans.take_back();
  }

  // Any thread may call these three.
  bool is_staged() const { return shop_.unstaged == 0; }
  double shown_rate() const { return shop_.throttle.uplink().shown(); }
  void vouch(double until) { shop_.vouched_until = until; }

  bool take_news() { return std::exchange(shop_.has_news, false); }

  // An order is taken, given to `kernels()`, which may run beside other calls, and then reported as done.
  Kernels& kernels() { return shop_.kernels; }
  bool has_orders() const { return !shop_.orders.empty(); }

  Order take_order() {
    Order order = std::move(shop_.orders.front());
    shop_.orders.pop_front();
    return order;
  }

  void on_order_done(const Order& order, const Byte* result) {
    order.parts.empty() ? contributor(order.strip).on_order_done(result) : owner(order.strip).on_order_done();
  }

  // A pass advances every step once. Passes are repeated until one returns only false, and then the flow waits for
  // its wires, its deadline, or a call from outside.
  size_t steps() const { return ends_.size() + tasks_.size(); }

  bool advance(size_t step, double now) {
    if (step >= ends_.size()) return tasks_[step - ends_.size()]->advance(now);
    Task& end = *ends_[step];
    if (!end.wire) return false;
    try {
      const bool moved = end.advance(now);
      if (end.is_done()) release(end, Ending::kDone);
      return moved;
    } catch (const Break& error) {
      release(end, error.ending, error.what);
      return true;
    }
  }

  Wire* wire(size_t step) const { return step < ends_.size() ? ends_[step]->wire : nullptr; }

  double deadline() const {
    double first = kNever;
    for (const Task* end : ends_) {
      if (end->wire) first = std::min({first, end->deadline(), shop_.throttle.deadline(end->sending)});
    }
    return first;
  }

 private:
  static constexpr double kHoldsOnLongLinks = 3;  // where many lanes take turns

  static Strip make_strip(int32_t number, const std::vector<int64_t>& cuts, const std::vector<int64_t>& offsets) {
    Strip strip = {number, cuts, {}};
    for (int64_t cut : cuts) strip.bounds.push_back(offsets.at(cut));
    if (cuts.size() < 2 ||
        std::adjacent_find(strip.bounds.begin(), strip.bounds.end(), std::greater_equal()) != strip.bounds.end()) {
      throw std::invalid_argument("a strip needs batches that aren't empty");
    }
    return strip;
  }

  void place_memory(int64_t buffers, int64_t buffer_bytes, const std::function<Byte*(int64_t)>& allocate) {
    buffer_bytes += -buffer_bytes & (Owner::kAlignment - 1);
    int64_t total = buffers * buffer_bytes;
    for (auto& [_, owner] : owners_) owner.place_windows([&](int64_t size) { return total += size, nullptr; });
    Byte* next = allocate(total);
    const auto take = [&](int64_t size) { return std::exchange(next, next + size); };
    for (auto& [_, owner] : owners_) owner.place_windows(take);
    while (buffers--) shop_.buffers.add(take(buffer_bytes));
  }

  void release(Task& end, Ending ending, std::string problem = "") {
    shop_.throttle.remove(end.sending);
    std::exchange(end.wire, nullptr)->end(ending, std::move(problem));
    shop_.has_news |= ending != Ending::kDone;
  }

  Workshop shop_;
  const Pace pace_;
  Outgoing parts_;
  const int64_t frame_bytes_;
  std::map<int32_t, Owner> owners_;  // by strip, as are the contributors
  std::map<int32_t, Contributor> contributors_;
  std::vector<Task*> ends_, tasks_;  // those that need a lane, and those that don't
};

}  // namespace p2pavg
