// A member's side of one strip that another owns: it sends its part, and stages the mean that comes back.
//
// 1. A batch is encoded where its mean will be staged. That mean can't come before the owner has the whole batch.
// 2. So no frame of the mean is read before the part has left up to its end, or a forged one could spoil the part.
// 3. Left to TCP, lanes share a link unevenly and overflow its queue, and the round ends with one owner working alone.
//    So a part runs only a lead ahead of the strip whose mean is furthest behind. On long links each lost packet then
//    halts all lanes for a round trip, so with BBR there is no lead, and only the throttle.
#pragma once

#include "flow/workshop.h"

namespace p2pavg {

class Contributor;

struct Pace {
  double lead;    // a fraction of a strip
  double hold;    // the longest that a batch is held back, so that its owner never takes that for silence
  int64_t burst;  // the bytes that each lane sends before it is paced
  std::optional<double> uplink;  // on long links, the rate that the throttle begins with, or 0
};

struct Outgoing {
  std::vector<const Contributor*> contributors;
  int64_t bytes = 0;
};

class Contributor final : public Task {
 public:
  Contributor(Workshop& shop, const Pace& pace, const Outgoing& parts, Strip strip)
      : shop_(shop), pace_(pace), parts_(parts), strip_(std::move(strip)), staged_(strip_.begin()) {}

  // Up to where the mean has arrived. Any thread may ask.
  int64_t staged() const { return staged_; }

  // The part goes on from `position`, which is the strip's end for a member that has no weight.
  void resume(int64_t position, int64_t frame_bytes, bool lend) {
    if (position < staged_ || position > strip_.end()) throw std::invalid_argument("a position outside the strip");
    offered_ = written_ = position;
    frame_bytes_ = frame_bytes;
    lend_ = lend;
    encoded_ = -1;  // a damaged frame may have been opened over it
    held_until_ = kNever;
  }

  void on_order_done(const Byte* part) {
    encoded_ = std::exchange(ordered_, -1);
    part_ = part;
  }

  bool advance(double now) override {
    const bool sent = send(now);
    return receive(now) || sent;
  }

  double deadline() const override { return held_until_; }
  bool is_done() const override { return staged_ == strip_.end(); }

 private:
  static constexpr double kShortestLead = 3;  // batches

  bool flush() {
    if (!wire->flush()) return false;
    written_ = offered_;
    return true;
  }

  bool send(double now) {
    if (!flush() || offered_ == strip_.end() || ordered_ >= 0) return false;
    const int64_t batch = strip_.batch_at(offered_), start = strip_.bounds[batch], stop = strip_.bounds[batch + 1];
    if (batch != encoded_) {
      const double progress = strip_.fraction(start) - shop_.throttle.lead() / parts_.bytes;
      if (!admit(start, stop, now) || !shop_.throttle.admits(sending, stop - start, progress, now)) return false;
      if (!(part_ = shop_.work(strip_, batch))) {
        ordered_ = batch;
        return false;
      }
      encoded_ = batch;
    }
    const int64_t size = std::min(stop - offered_, frame_bytes_);
    wire->offer_data({part_ + (offered_ - start), size}, lend_);
    offered_ += size;
    flush();
    return true;
  }

  bool admit(int64_t start, int64_t stop, double now) {
    const double due = strip_.fraction(start) - std::max(pace_.lead, kShortestLead / strip_.batches());
    const auto lags = [&](const Contributor* other) { return other->strip_.fraction(other->staged_) < due; };
    if (!lend_ && stop - strip_.begin() > pace_.burst && now < held_until_ &&
        std::any_of(parts_.contributors.begin(), parts_.contributors.end(), lags)) {
      held_until_ = std::min(held_until_, now + pace_.hold);
      return false;
    }
    held_until_ = kNever;
    return true;
  }

  bool receive(double now) {
    if (is_done()) return false;
    const int64_t size = wire->expect(std::min(strip_.end() - staged_, frame_bytes_), true, now);
    if (size == 0) return !wire->awaits_input;
    if (staged_ + size > written_ || is_being_encoded_before(staged_ + size)) return false;
    if (!wire->read(shop_.mean.data + staged_, now)) return false;
    staged_ += size;
    if (is_done()) shop_.on_strip_staged();
    return true;
  }

  // Whether another thread may be encoding into the mean before `position`, on an order from before a reset.
  bool is_being_encoded_before(int64_t position) const { return ordered_ >= 0 && strip_.bounds[ordered_] < position; }

  Workshop& shop_;
  const Pace& pace_;
  const Outgoing& parts_;
  const Strip strip_;
  std::atomic<int64_t> staged_;
  int64_t offered_ = 0, written_ = 0;    // up to where the part was given to this lane, and has left on it
  int64_t encoded_ = -1, ordered_ = -1;  // batches
  const Byte* part_ = nullptr;           // the encoded batch
  int64_t frame_bytes_ = 0;
  bool lend_ = false;
  double held_until_ = kNever;
};

}  // namespace p2pavg
