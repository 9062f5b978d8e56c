// The owner's side of one strip: it gathers parts in a bounded window, reduces them, and serves the mean.
//
// 1. A batch is reduced once every part of it is there, in the order of the seats.
// 2. The mean is written straight into the staging buffer and served from there, so a slow reader holds nobody up.
// 3. A lane with no mean to carry gets wait frames, so that only the root of a stall is blamed. They stop
//    when Python does, since this member then can't finish the round either.
#pragma once

#include <deque>

#include "flow/workshop.h"

namespace p2pavg {

class Owner final : public Task {
 public:
  // Another member, and its lane of the moment.
  class Guest final : public Task {
   public:
    Guest(const Owner& owner, int64_t position) : owner_(owner), received_(position) {}

    // Up to where its part has arrived. Any thread may ask.
    int64_t received() const { return received_; }

    // The mean goes on from `position`.
    void resume(int64_t position, int64_t frame_bytes, bool lend, double now) {
      if (position < owner_.strip_.begin() || position > owner_.staged()) {
        throw std::invalid_argument("a position outside what was sent");
      }
      offered_ = position;
      frame_bytes_ = frame_bytes;
      lend_ = lend;
      is_flushed_ = true;
      quiet_since_ = now;
    }

    bool advance(double now) override {
      const bool sent = send(now);
      return receive(now) || sent;
    }

    double deadline() const override {
      const bool is_idle = is_flushed_ && offered_ == owner_.staged() && offered_ < owner_.strip_.end();
      return is_idle ? quiet_since_ + owner_.keepalive_ : kNever;
    }

    bool is_done() const override { return is_flushed_ && offered_ == owner_.strip_.end(); }

   private:
    friend Owner;

    bool send(double now) {
      if (!(is_flushed_ = wire->flush())) return false;
      if (const int64_t size = std::min(owner_.staged() - offered_, frame_bytes_)) {
        if (!owner_.shop_.throttle.admits(sending, size, owner_.strip_.fraction(offered_), now)) return false;
        wire->offer_data({owner_.shop_.mean.data + offered_, size}, lend_);
        offered_ += size;
      } else if (now >= deadline()) {
        if (now < owner_.shop_.vouched_until) wire->offer_wait();
      } else {
        return false;
      }
      quiet_since_ = now;
      is_flushed_ = wire->flush();
      return true;
    }

    bool receive(double now) {
      const Strip& strip = owner_.strip_;
      const int64_t batch = strip.batch_at(received_);
      if (received_ == strip.end() || batch >= owner_.reduced_ + owner_.depth_) return false;
      const int64_t size = wire->expect(std::min(strip.bounds[batch + 1] - received_, owner_.frame_bytes_), false, now);
      if (size == 0 || !wire->read(slot(batch) + (received_ - strip.bounds[batch]), now)) return false;
      received_ += size;
      return true;
    }

    Byte* slot(int64_t batch) const { return window_ + batch % owner_.depth_ * owner_.slot_bytes_; }

    const Owner& owner_;
    Byte* window_ = nullptr;
    std::atomic<int64_t> received_;
    int64_t offered_ = 0, frame_bytes_ = 0;
    bool lend_ = false, is_flushed_ = true;
    double quiet_since_ = 0;
  };

  Owner(Workshop& shop, Strip strip, int32_t seat, const std::vector<double>& weights, int64_t frame_bytes,
        int64_t window_bytes, double keepalive)
      : shop_(shop),
        strip_(std::move(strip)),
        seat_(seat),
        weights_(weights),
        frame_bytes_(frame_bytes),
        keepalive_(keepalive) {
    for (int64_t batch = 0; batch < strip_.batches(); ++batch) {
      slot_bytes_ = std::max(slot_bytes_, strip_.bounds[batch + 1] - strip_.bounds[batch]);
    }
    slot_bytes_ += -slot_bytes_ & (kAlignment - 1);
    depth_ = std::clamp<int64_t>(window_bytes / slot_bytes_, 1, strip_.batches());
    for (int32_t each = 0; each < seats(); ++each)
      guests_.emplace_back(*this, sends(each) ? strip_.begin() : strip_.end());
  }

  static constexpr int64_t kAlignment = 64;

  // Calls `take(size)` for each window.
  template <class F>
  void place_windows(F take) {
    for (int32_t seat = 0; seat < seats(); ++seat) {
      if (sends(seat)) guests_[seat].window_ = take(depth_ * slot_bytes_);
    }
  }

  Guest& guest(int32_t seat) {
    if (seat == seat_) throw std::invalid_argument("an owner needs no lane to itself");
    return guests_.at(seat);
  }

  // Any thread may ask for these two: up to where the mean is staged, and the seats whose parts hold up its next batch.
  int64_t staged() const { return strip_.bounds[reduced_]; }

  std::vector<int32_t> awaited() const {
    const int64_t due = strip_.bounds[std::min(reduced_ + 1, strip_.batches())];
    std::vector<int32_t> result;
    for (int32_t seat = 0; seat < seats(); ++seat) {
      if (guests_[seat].received_ < due) result.push_back(seat);
    }
    return result;
  }

  void on_order_done() {
    is_ordered_ = false;
    if (++reduced_ == strip_.batches()) shop_.on_strip_staged();
  }

  bool advance(double) override {
    const int64_t batch = reduced_;
    if (is_ordered_ || batch == strip_.batches()) return false;
    const int64_t stop = strip_.bounds[batch + 1], size = stop - strip_.bounds[batch];
    for (const Guest& guest : guests_) {
      if (guest.received_ < stop) return false;
    }
    std::vector<Contribution> parts;
    for (int32_t seat = 0; seat < seats(); ++seat) {
      if (sends(seat)) parts.push_back({Bytes{guests_[seat].slot(batch), size}, weights_[seat]});
      if (seat == seat_ && weights_[seat] > 0) parts.push_back({std::nullopt, weights_[seat]});
    }
    is_ordered_ = true;
    if (!shop_.work(strip_, batch, std::move(parts))) return false;
    on_order_done();
    return true;
  }

 private:
  int32_t seats() const { return static_cast<int32_t>(weights_.size()); }
  bool sends(int32_t seat) const { return seat != seat_ && weights_[seat] > 0; }

  Workshop& shop_;
  const Strip strip_;
  const int32_t seat_;
  const std::vector<double> weights_;
  const int64_t frame_bytes_;
  const double keepalive_;
  int64_t slot_bytes_ = 0, depth_;   // a window is `depth_` slots, each for one batch
  std::deque<Guest> guests_;         // by seat
  std::atomic<int64_t> reduced_{0};  // batches
  bool is_ordered_ = false;
};

}  // namespace p2pavg
