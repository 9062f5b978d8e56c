// One window for all that a member sends on long links, parts and means alike.
//
// TCP sizes each lane's window as if it had the link alone. Together they overflow the link's queue, and the round ends
// with the lane that lost the most working alone. So:
// 1. All lanes together keep at most `Gains::window` round trips of the link's rate in flight, and send at
//    `Gains::pace` times that rate. A lane that repairs a loss counts only what is still travelling.
// 2. A lane gets a frame only when TCP is about to send it. Where room is short, the one that is furthest behind does.
// 3. No frame is held for longer than `hold`, so that nobody takes this for silence.
#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "flow/uplink.h"
#include "flow/wire.h"

namespace p2pavg {

constexpr double kNever = std::numeric_limits<double>::infinity();

class Throttle {
 public:
  // The sending side of one end.
  class Lane {
    friend Throttle;
    const Wire* wire_ = nullptr;
    int64_t delivered_ = 0, arrived_ = 0, allowance_ = 1;
    int64_t wanted_ = 0;  // the size of the frame that is held
    double progress_ = 0, held_until_ = kNever;
  };

  // `rate` is what the last round's `Uplink` showed, or 0. With none at all, every frame is admitted.
  Throttle(std::optional<double> rate, double hold) : is_on_(rate), hold_(hold), uplink_(rate.value_or(0)) {}

  const Uplink& uplink() const { return uplink_; }

  void add(Lane& lane, const Wire& wire) {
    if (!is_on_) return;
    lane.wire_ = &wire;
    uplink_.note_round_trip(wire.backlog().round_trip);
    lanes_.push_back(&lane);
  }

  void remove(Lane& lane) {
    lanes_.erase(std::remove(lanes_.begin(), lanes_.end(), &lane), lanes_.end());
    lane = {};
  }

  // Whether a frame may leave, on a lane that has sent the fraction `progress`. If not, ask again at `deadline`.
  bool admits(Lane& lane, int64_t size, double progress, double now) {
    if (!is_on_) return true;
    if (now >= next_look_) look(now);
    if (now < lane.held_until_ && (room_ <= 0 || lane.allowance_ <= 0 || progress > cutoff_)) {
      lane.wanted_ = size, lane.progress_ = progress;
      lane.held_until_ = std::min(lane.held_until_, now + hold_);
      return false;
    }
    lane.wanted_ = 0, lane.held_until_ = kNever;
    lane.allowance_ -= size, room_ -= size;
    return true;
  }

  // How far the parts should be ahead of the means, in bytes. The means alone can then fill the link at the end.
  double lead() const { return lead_; }

  double deadline(const Lane& lane) const { return lane.wanted_ ? std::min(next_look_, lane.held_until_) : kNever; }

 private:
  // No system call waits for an acknowledgement, so the lanes are looked at.
  static constexpr double kLooksInARoundTrip = 16, kLooksMadeUp = 4;
  static constexpr double kLeadRoundTrips = 2;
  static constexpr double kFirstProduct = 128 << 10, kSmallestProduct = 16 << 10;  // of rate and round trip

  void look(double now) {
    int64_t flying = 0;
    std::vector<std::pair<double, int64_t>> held;
    for (Lane* lane : lanes_) {
      const int64_t written = lane->wire_->written, arrived = lane->wire_->arrived;
      const Backlog backlog = lane->delivered_ < written ? lane->wire_->backlog() : Backlog{};
      const int64_t delivered = std::max(lane->delivered_, written - backlog.unsent - backlog.flying);
      delivered_ += delivered - std::exchange(lane->delivered_, delivered);
      arrived_ += arrived - std::exchange(lane->arrived_, arrived);
      flying += backlog.flying;
      lane->allowance_ = 1 + backlog.flying * kLooksMadeUp / kLooksInARoundTrip - backlog.unsent;
      if (lane->wanted_ && lane->allowance_ > 0) held.emplace_back(lane->progress_, lane->wanted_);
    }
    uplink_.learn({now, delivered_, arrived_, flying});

    const Gains gains = uplink_.gains();
    const double least = uplink_.is_known() ? kSmallestProduct : kFirstProduct;
    const double product = std::max(uplink_.rate() * uplink_.round_trip(), least);
    const double step = uplink_.round_trip() / kLooksInARoundTrip, each = gains.pace * product / kLooksInARoundTrip;
    const double earned = each * std::min(1 + (now - next_look_) / step, kLooksMadeUp);
    room_ = std::min(gains.window * product - flying, std::clamp(room_, -2 * earned, 0.0) + earned);
    next_look_ = now + step;
    lead_ = kLeadRoundTrips * product;
    cutoff_ = find_cutoff(std::move(held), room_);
  }

  // The progress of the last of the held frames that there is room for.
  static double find_cutoff(std::vector<std::pair<double, int64_t>> held, double room) {
    std::sort(held.begin(), held.end());
    for (const auto& [progress, size] : held) {
      if ((room -= size) <= 0) return progress;
    }
    return kNever;
  }

  const bool is_on_;
  const double hold_;
  Uplink uplink_;
  std::vector<Lane*> lanes_;
  int64_t delivered_ = 0, arrived_ = 0;
  double next_look_ = 0, room_ = 0, lead_ = 0, cutoff_ = kNever;
};

}  // namespace p2pavg
