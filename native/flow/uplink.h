// What a member's lanes have shown of its uplink, and how hard to press it.
//
// 1. The rate is the best average over `kAveraged` round trips. Over less, ACKs that come in a bunch would inflate it.
// 2. While it is unknown, and after a while with no queue, it is searched for: each flight's rate counts, and until
//    there is a queue the window runs well ahead of that. The search ends when the rate has stopped rising.
// 3. Otherwise the pace is a little over the rate until there is a queue, and then holds that queue where it is.
// 4. ACKs also wait in the other members' queues. But a round moves as much down as up, so a member that gets more than
//    it sends may be the victim of such a queue, and not its cause. It presses on, and if it is far behind it searches.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>

namespace p2pavg {

struct Gains {
  double window, pace;
};

class Uplink {
 public:
  // The bytes that have been acknowledged and that have arrived so far, and those that are on their way.
  struct Flight {
    double time;
    int64_t delivered, arrived, flying;
  };

  explicit Uplink(double rate) : proven_(rate), is_searching_(rate == 0) {}

  bool is_known() const { return proven_ > 0 && !is_searching_; }
  double rate() const { return std::max(proven_, found_); }
  double round_trip() const { return round_trip_; }

  // The best average of this round alone, or 0 if it is too short for one. Any thread may ask.
  double shown() const { return shown_; }

  void note_round_trip(double seconds) { round_trip_ = std::max(round_trip_, seconds); }

  Gains gains() const {
    if (is_searching_) return delay_ < kShortQueue || lag_ > kNoise ? kOpen : kSteady;
    if (lag_ > kNoise) return kBehind;
    if (delay_ < kLongQueue || !latest_) return kSteady;
    return {kSteady.window, std::clamp(latest_ / proven_, kSlowestPace, kSteady.pace)};
  }

  void learn(const Flight& now) {
    if (flights_.empty()) noticed_ = now.time;
    for (; landed_ < flights_.size() && has_landed(flights_[landed_], now); ++landed_) {
      const Flight& then = flights_[landed_];
      delay_ = (now.time - then.time) / round_trip_;
      if (is_searching_) found_ = std::max(found_, measure(then, now));
    }
    for (; landed_ && now.time - flights_.front().time >= kAveraged * round_trip_; --landed_) {
      latest_ = measure(flights_.front(), now);
      shown_ = std::max(shown(), latest_ / kNoise);
      proven_ = std::max(proven_, shown());
      flights_.pop_front();
    }
    if (landed_) lag_ = lag(flights_[is_searching_ ? landed_ - 1 : 0], now);
    flights_.push_back(now);
    choose_mode(now.time);
  }

 private:
  static constexpr double kShortestRoundTrip = 0.02;
  static constexpr double kAveraged = 4, kPatience = 3;           // round trips
  static constexpr double kShortQueue = 1.15, kLongQueue = 1.35;  // a flight's time, in round trips
  static constexpr double kRise = 1.15, kNoise = 1.05, kFarBehind = 1.3, kSlowestPace = 0.9;
  // A link's queue commonly holds a round trip, so a window of 2 is the most that loses nothing.
  static constexpr Gains kSteady = {1.7, 1.08}, kBehind = {1.95, 1.15};
  // A flight is measured a round trip late, so this about doubles the rate in each.
  static constexpr Gains kOpen = {2.8, 2.8};

  static double measure(const Flight& then, const Flight& now) {
    return (now.delivered - then.delivered) / (now.time - then.time);
  }

  static double lag(const Flight& then, const Flight& now) {
    return (now.arrived - then.arrived) / (now.delivered - then.delivered + 1.0);
  }

  bool has_landed(const Flight& flight, const Flight& now) const {
    const double seconds = now.time - flight.time;
    const bool is_whole = now.delivered - flight.delivered >= flight.flying;
    return seconds >= (is_whole ? 1 : kAveraged) * round_trip_;
  }

  void choose_mode(double now) {
    const bool is_rising = is_searching_ && found_ > kRise * mark_,
               is_queued = delay_ >= kShortQueue && lag_ < kFarBehind;
    if (is_rising) mark_ = found_;
    if (is_rising || is_queued != is_searching_) noticed_ = now;
    if (now - noticed_ <= kPatience * round_trip_) return;
    is_searching_ = !is_searching_;
    noticed_ = now, found_ = mark_ = 0;
  }

  double round_trip_ = kShortestRoundTrip;  // the longest of the lanes', with empty queues
  std::deque<Flight> flights_;
  size_t landed_ = 0;           // of those
  double delay_ = 1;            // of the last that landed, in round trips
  double proven_, latest_ = 0;  // averages
  std::atomic<double> shown_{0};
  double found_ = 0, mark_ = 0;  // the search's best, and that when it last rose
  double lag_ = 1;               // what has lately arrived, over what was delivered
  bool is_searching_;
  double noticed_ = 0;  // the last sign that the mode is the right one
};

}  // namespace p2pavg
