// The flow without Python, for the sanitizers: `flow_check FIRST_SEED SEEDS` prints "ok" or what is wrong.
// It is built with -DSCENARIO=fuzz or -DSCENARIO=pumps. Both are inline, so that only that one is compiled.
//
// A "value" here is a byte, a mean is the parts' sum, and the cipher is a checksum. Every buffer has its exact size.
#include <sys/socket.h>

#include <cstdio>
#include <numeric>
#include <random>
#include <thread>

#include "flow/pump.h"

using namespace p2pavg;

namespace {

long current_seed;
std::mt19937_64 rng;
int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(rng() % (high - low + 1)); }

void require(bool holds, const char* what) {
  if (holds) return;
  std::printf("seed %ld: %s\n", current_seed, what);
  std::exit(0);
}

class Checksum final : public Cipher {
 public:
  void seal(Bytes header, Bytes body, Byte* sealed) override {
    std::copy_n(body.data, body.size, sealed);
    tag(header, body, ++sealed_, sealed + body.size);
  }

  bool open(Bytes header, Bytes sealed, Byte* body) override {
    const int64_t size = sealed.size - kTagSize;
    Byte wanted[kTagSize];
    tag(header, {sealed.data, size}, ++opened_, wanted);
    std::copy_n(sealed.data, size, body);  // a real cipher may also write before it checks
    return std::equal(wanted, wanted + kTagSize, sealed.data + size);
  }

 private:
  void tag(Bytes header, Bytes body, uint64_t sum, Byte* out) const {
    for (const Bytes& piece : {header, body}) {
      for (int64_t i = 0; i < piece.size; ++i) sum = sum * 1099511628211u + piece.data[i];
    }
    for (int64_t i = 0; i < kTagSize; ++i) out[i] = static_cast<Byte>(sum >> i % 8 * 8);
  }

  uint64_t sealed_ = 0, opened_ = 0;
};

std::unique_ptr<Wire> make_wire(std::unique_ptr<ByteStream> stream, bool is_sealed, int pid) {
  return std::make_unique<Wire>(std::move(stream), "", is_sealed ? std::make_unique<Checksum>() : nullptr, pid);
}

struct Round {
  std::vector<int64_t> offsets = {0};
  Assignment given;  // strip i is seat i's

  Round(int seats, int64_t largest_chunk) {
    given = {0,      {}, {}, between(8, 2 * largest_chunk), between(1, 4 * largest_chunk), 0.002, {0.1, 0.002, 0, {}},
             "an id"};
    if (between(0, 1)) given.pace.uplink = between(0, 1000);
    for (int32_t seat = 0; seat < seats; ++seat) {
      given.weights.push_back(seat == 0 || between(0, 4));
      std::vector<int64_t> cuts = {static_cast<int64_t>(offsets.size()) - 1};
      for (int64_t left = between(1, 8); left--;) {
        offsets.push_back(offsets.back() + between(1, largest_chunk));
        cuts.push_back(cuts.back() + 1);
      }
      given.strips.emplace_back(seat, seat, cuts);
    }
  }

  int64_t begin(int strip) const { return offsets[std::get<2>(given.strips[strip]).front()]; }
  int64_t end(int strip) const { return offsets[std::get<2>(given.strips[strip]).back()]; }
};

struct Member final : Kernels {
  const Round& round;
  const bool is_slow;
  std::vector<Byte> values, mean, memory;
  std::optional<Flow> flow;

  Member(const Round& round, int seat, bool is_slow)
      : round(round), is_slow(is_slow), values(round.offsets.back()), mean(values) {
    for (Byte& value : values) value = static_cast<Byte>(rng());
    Assignment given = round.given;
    given.seat = seat;
    flow.emplace(given, round.offsets, Span<Byte>{mean.data(), round.offsets.back()}, *this,
                 [&](int64_t size) { return memory.resize(size), memory.data(); });
    flow->vouch(kNever);
  }

  bool may_take_long() const override { return is_slow; }

  const Byte* run(const Order& order) override {
    const Span<Byte> room = order.room;
    const Byte* own = values.data() + round.offsets[order.lo];
    for (int64_t i = 0; i < room.size; ++i) {
      room.data[i] = order.parts.empty() ? own[i] : 0;
      for (const Contribution& part : order.parts) room.data[i] += part.wire ? part.wire->data[i] : own[i];
    }
    return room.data;
  }
};

using Members = std::deque<Member>;

bool is_staged(Members& members) {
  for (Member& member : members) {
    for (size_t strip = 0; strip < members.size(); ++strip) {
      if (member.flow->staged(strip) < member.round.end(strip)) return false;
    }
  }
  return true;
}

void require_right_means(const Members& members) {
  std::vector<Byte> sum(members[0].values.size());
  for (size_t seat = 0; seat < members.size(); ++seat) {
    for (size_t i = 0; i < sum.size(); ++i)
      sum[i] += members[0].round.given.weights[seat] ? members[seat].values[i] : 0;
  }
  for (const Member& member : members) require(member.mean == sum, "a wrong mean");
}

// A contributor's lane to an owner, which is opened again whenever one end breaks.
struct Lane {
  int from, to;
  std::unique_ptr<Wire> ends[2] = {};

  bool needs_opening(Members& members) const {
    if (members[from].flow->staged(to) == members[from].round.end(to)) return false;
    return !ends[0] || ends[0]->ending > Ending::kDone || ends[1]->ending > Ending::kDone;
  }

  // With no cipher a spoiled frame may pass for data. Python then refuses the position to resume from.
  bool is_out_of_step(Members& members) const { return members[from].flow->staged(to) > members[to].flow->staged(to); }

  // `with(seat, function)` calls it while that flow may be used, and `make()` returns two connected streams.
  template <class With, class Make>
  void open(Members& members, bool is_sealed, int pid, With with, Make make) {
    Flow &contributor = *members[from].flow, &owner = *members[to].flow;
    if (ends[0]) with(from, [&] { contributor.detach(*ends[0]); }), with(to, [&] { owner.detach(*ends[1]); });
    if (contributor.staged(to) == members[from].round.end(to)) return;
    auto [ours, theirs] = make();
    ends[0] = make_wire(std::move(ours), is_sealed, pid);
    ends[1] = make_wire(std::move(theirs), is_sealed, pid);
    const int64_t frame = between(8, members[0].round.given.frame_bytes), mean = contributor.staged(to);
    const int64_t part = owner.owner(to).guest(from).received();
    with(from, [&] { contributor.attach(*ends[0], to, to, part, frame, pid, 0); });
    with(to, [&] { owner.attach(*ends[1], to, from, mean, frame, pid, 0); });
  }
};

std::vector<Lane> all_lanes(int seats) {
  std::vector<Lane> lanes;
  for (int i = 0; i < seats * seats; ++i) {
    if (i / seats != i % seats) lanes.push_back({i / seats, i % seats});
  }
  return lanes;
}

// Moves bytes in pieces of any size, and while `*spoiling` is above 0, now and then changes, drops or adds some.
class Garbler final : public ByteStream {
 public:
  using Queue = std::shared_ptr<std::deque<Byte>>;
  Garbler(Queue out, Queue in, int* spoiling) : out_(out), in_(in), spoiling_(spoiling) {}

  int64_t send(Bytes first, Bytes) override {
    const int64_t count = between(0, 3) ? first.size : between(0, first.size);
    std::vector<Byte> bytes(first.data, first.data + count);
    if (count && *spoiling_ > 0 && between(0, 7) == 0) spoil(bytes), --*spoiling_;
    out_->insert(out_->end(), bytes.begin(), bytes.end());
    return count;
  }

  int64_t receive(Span<Byte> room) override {
    const int64_t most = std::min<int64_t>(room.size, in_->size()), count = between(0, 3) ? most : between(0, most);
    std::copy_n(in_->begin(), count, room.data);
    in_->erase(in_->begin(), in_->begin() + count);
    return count;
  }

 private:
  static void spoil(std::vector<Byte>& bytes) {
    const Byte kinds[] = {0, kData, kWait, kLoan, 0xff};
    const int64_t at = between(0, between(0, 1) ? bytes.size() - 1 : std::min<int64_t>(bytes.size() - 1, kHeaderSize));
    const Byte sizes[] = {0, 1, kLoanSize, static_cast<Byte>(rng())};
    switch (between(0, 3)) {
      case 0:
        bytes[at] ^= 1 << between(0, 7);
        break;
      case 1:
        bytes.resize(at);
        break;
      case 2:
        bytes[0] = kinds[between(0, 4)];
        break;
      default:
        bytes.insert(bytes.begin(), {kinds[between(0, 4)], 0, 0, 0, sizes[between(0, 3)]});
    }
  }

  Queue out_, in_;
  int* spoiling_;
};

// Whatever arrives, nothing is touched outside its buffer and the round ends. With a cipher, its mean is right.
inline void fuzz() {
  const int seats = between(2, 3);
  const bool is_sealed = between(0, 2);
  const int pid = !is_sealed && between(0, 1) ? -1 : 0;  // loans are parsed, and no process can be read
  const Round round(seats, 200);
  Members members;
  for (int seat = 0; seat < seats; ++seat) members.emplace_back(round, seat, between(0, 1));
  std::vector<Lane> lanes = all_lanes(seats);
  int spoiling = between(0, 20);
  const auto make = [&] {
    const auto a = std::make_shared<std::deque<Byte>>(), b = std::make_shared<std::deque<Byte>>();
    return std::pair(std::make_unique<Garbler>(a, b, &spoiling), std::make_unique<Garbler>(b, a, &spoiling));
  };
  std::vector<std::vector<Order>> orders(seats);
  for (int turn = 0; !is_staged(members); ++turn) {
    require(turn < 1000000, "a round that never ends");
    for (Lane& lane : lanes) {
      // Bytes that were dropped leave both ends waiting, until one of them gives up on the lane.
      if (lane.needs_opening(members) || between(0, 200) == 0) {
        if (!is_sealed && lane.is_out_of_step(members)) return;
        lane.open(members, is_sealed, turn < 100 ? pid : 0, [](int, auto function) { function(); }, make);
      }
    }
    const int seat = between(0, seats - 1);
    Flow& flow = *members[seat].flow;
    for (size_t step = 0; step < flow.steps(); ++step) {
      if (Wire* wire = flow.wire(step)) wire->awaits_input = wire->awaits_output = false;
      flow.advance(step, turn * 0.001);
    }
    while (flow.has_orders()) orders[seat].push_back(flow.take_order());
    if (between(0, 2)) continue;
    for (const Order& order : std::exchange(orders[seat], {})) flow.on_order_done(order, members[seat].run(order));
  }
  if (is_sealed) require_right_means(members);
  for (Member& member : members) member.flow->stop();
}

// Each member has a pump, and this thread does what Python does: replaces lanes, and reads progress.
inline void pumps() {
  const int seats = 3;
  const bool is_sealed = between(0, 2);
  const Round round(seats, 5000);
  Members members;
  std::vector<std::shared_ptr<Pump>> pumps;
  std::vector<std::thread> threads;
  for (int seat = 0; seat < seats; ++seat) {
    pumps.push_back(std::make_shared<Pump>(*members.emplace_back(round, seat, between(0, 1)).flow, 0));
    for (auto job : {&Pump::run, &Pump::fill_orders}) threads.emplace_back(job, pumps.back());
  }
  const auto with = [&](int seat, auto function) {
    const std::lock_guard held(pumps[seat]->turn);
    function();
    pumps[seat]->wake();
  };
  std::vector<int> sockets;
  const auto make = [&] {
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "no sockets");
    const int room = between(0, 1) ? 1 : 1 << 20;  // the least that the system allows, so that sends block too
    for (int end : ends) {
      fcntl(end, F_SETFL, O_NONBLOCK);
      setsockopt(end, SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
      sockets.push_back(end);
    }
    return std::pair(std::make_unique<Socket>(ends[0]), std::make_unique<Socket>(ends[1]));
  };
  std::vector<Lane> lanes = all_lanes(seats);
  int resets = between(0, 10);
  for (int turn = 0; !is_staged(members); ++turn) {
    require(turn < 100000, "a round that never ends");
    for (Lane& lane : lanes) {
      if (lane.needs_opening(members) || (between(0, 9) == 0 && resets-- > 0))
        lane.open(members, is_sealed, 0, with, make);
      require(lane.ends[0]->data_received <= lane.ends[0]->arrived, "data that never arrived");
    }
    if (between(0, 9) == 0 && resets-- > 0) shutdown(sockets[between(0, sockets.size() - 1)], SHUT_RDWR);
    std::vector<pollfd> bells;
    for (const auto& pump : pumps) bells.push_back({pump->news.descriptor(), POLLIN, 0});
    poll(bells.data(), bells.size(), 1);
    for (int seat = 0; seat < seats; ++seat) {
      Flow& flow = *members[seat].flow;
      require(flow.owner(seat).awaited().size() < seats, "an owner that awaits itself");
      if (bells[seat].revents) pumps[seat]->news.silence();
      flow.vouch(kNever);
    }
  }
  for (int seat = 0; seat < seats; ++seat) with(seat, [&] { members[seat].flow->stop(), pumps[seat]->stop(); });
  for (int each : sockets) close(each);
  for (std::thread& thread : threads) thread.join();
  require_right_means(members);
}

}  // namespace

int main(int count, char** words) {
  require(count == 3, "usage: flow_check FIRST_SEED SEEDS");
  for (long seed = std::atol(words[1]), stop = seed + std::atol(words[2]); seed < stop; ++seed) {
    current_seed = seed;
    rng.seed(seed);
    SCENARIO();
  }
  std::puts("ok");
}
