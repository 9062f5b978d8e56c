// The flow and its wires as Python sees them, and the streams that Python provides.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <thread>

#include "bound.h"
#include "flow/aegis.h"
#include "flow/pump.h"

using namespace nb::literals;

namespace p2pavg {
namespace {

nb::object view(Bytes bytes, int access = PyBUF_READ) {
  PyObject* made = PyMemoryView_FromMemory(reinterpret_cast<char*>(const_cast<Byte*>(bytes.data)), bytes.size, access);
  if (!made) throw nb::python_error();
  return nb::steal(made);
}

std::string text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// A stream of the simulator. No pump drives it, so the caller has the GIL.
class PythonStream final : public ByteStream {
 public:
  explicit PythonStream(nb::object stream) : stream_(std::move(stream)) {}

  Backlog backlog() const override {
    const auto [unsent, flying, round_trip] = nb::cast<std::tuple<int64_t, int64_t, double>>(stream_.attr("backlog")());
    return {unsent, flying, round_trip};
  }

  int64_t send(Bytes first, Bytes) override { return call("try_send", view(first)); }
  int64_t receive(Span<Byte> room) override {
    return call("try_receive_into", view({room.data, room.size}, PyBUF_WRITE));
  }

 private:
  int64_t call(const char* method, nb::object buffer) {
    try {
      return nb::cast<int64_t>(stream_.attr(method)(buffer));
    } catch (const nb::python_error& error) {
      if (!error.matches(nb::module_::import_("p2pavg.errors").attr("ConnectionLostError"))) throw;
      throw Break{Ending::kLost, nb::str(error.value()).c_str()};
    }
  }

  nb::object stream_;
};

Bytes span(const nb::bytes& bytes) {
  return {static_cast<const Byte*>(bytes.data()), static_cast<int64_t>(bytes.size())};
}

Aegis::Block block(const nb::bytes& bytes) {
  Aegis::Block made;
  if (bytes.size() != made.size()) throw std::invalid_argument("a key or a nonce has 16 bytes");
  std::memcpy(made.data(), bytes.data(), made.size());
  return made;
}

nb::bytes aegis128l(nb::bytes key, nb::bytes nonce, nb::bytes header, nb::bytes body) {
  std::vector<Byte> sealed(body.size() + Cipher::kTagSize);
  Aegis::encrypt(block(key), block(nonce), span(header), span(body), sealed.data());
  return nb::bytes(sealed.data(), sealed.size());
}

// `keys` are for sending and for receiving, and `sealed` frames have left under the first.
void construct_wire(Wire* self, nb::object stream, nb::bytes ahead,
                    const std::optional<std::tuple<nb::bytes, nb::bytes>>& keys, uint64_t sealed, int peer_pid) {
  std::unique_ptr<ByteStream> bytes;
  std::unique_ptr<Cipher> cipher;
  if (nb::isinstance<nb::int_>(stream)) {
    bytes = std::make_unique<Socket>(nb::cast<int>(stream));
  } else {
    bytes = std::make_unique<PythonStream>(stream);
  }
  if (keys) cipher = std::make_unique<Aegis>(block(std::get<0>(*keys)), block(std::get<1>(*keys)), sealed);
  new (self) Wire(std::move(bytes), text(ahead), std::move(cipher), peer_pid);
}

// A flow, all the Python objects whose memory it uses, and its pump if it has one. One Python thread calls it.
class HeldFlow {
 public:
  HeldFlow(std::shared_ptr<PayloadKernels> kernels, nb::object mean, nb::callable allocate, nb::bytes round_id,
           int32_t seat, std::vector<double> weights, decltype(Assignment::strips) strips, int64_t frame_bytes,
           int64_t window_bytes, double keepalive, double lead, double hold, int64_t burst,
           std::optional<double> uplink)
      : mean_(mean),
        kernels_(kernels),
        flow_({seat,
               std::move(weights),
               std::move(strips),
               frame_bytes,
               window_bytes,
               keepalive,
               {lead, hold, burst, uplink},
               text(round_id)},
              kernels->layout().offsets(), mean_.span(), *kernels, [&](int64_t size) {
                const Span<Byte> room = memory_.emplace(allocate(size)).span();
                if (room.size < size) throw std::invalid_argument("too little memory was allocated");
                return room.data;
              }) {}

  // A forked child has no pump's thread, and may have its lock for good.
  ~HeldFlow() {
    if (getpid() == process_) stop();
  }

  Flow& flow() { return flow_; }

  // Its thread is no thread of Python's, so it never waits for the GIL. It ends after `stop`.
  std::shared_ptr<Pump> start_pump(double now) {
    if (pump_) throw std::invalid_argument("a flow has one pump");
    pump_ = std::make_shared<Pump>(flow_, now);
    std::thread(&Pump::run, pump_).detach();
    return pump_;
  }

  // Without a pump: does all that can be done, and returns when to call again if nothing else happens.
  double advance(double now) {
    if (pump_) throw std::invalid_argument("its pump advances this flow");
    for (bool moved = true; std::exchange(moved, false);) {
      for (size_t step = 0; step < flow_.steps(); ++step) moved |= flow_.advance(step, now);
      for (; flow_.has_orders(); moved = true) {
        const Order order = flow_.take_order();
        flow_.on_order_done(order, kernels_->run(order));
      }
    }
    return flow_.deadline();
  }

  void attach(nb::object wire, int32_t strip, int32_t seat, int64_t position, int64_t frame_bytes, bool lend,
              double now) {
    Wire& given = nb::cast<Wire&>(wire);
    change([&] { flow_.attach(given, strip, seat, position, frame_bytes, lend, now); });
    wires_[{strip, seat}] = wire;
  }

  void detach(const Wire& wire) {
    if (wire.ending == Ending::kNone) change([&] { flow_.detach(wire); });
  }

  // Raises what has ended the pump.
  void take_news() {
    if (!pump_) return;
    pump_->news.silence();
    std::exception_ptr failure;
    if (pump_->has_failed) change([&] { failure = pump_->take_failure(); });
    if (failure) std::rethrow_exception(failure);
  }

  void stop() {
    change([&] {
      flow_.stop();
      if (pump_) pump_->stop();
    });
    pump_.reset();
    wires_.clear();
  }

 private:
  // Other threads run while this one waits for the pump, which doesn't stand still while this one gets the GIL back.
  template <class F>
  void change(F function) {
    if (!pump_) return function();
    std::optional<WithoutGil> released;
    std::unique_lock held(pump_->turn, std::try_to_lock);
    if (!held) {
      released.emplace();
      held.lock();
    }
    function();
    held.unlock();
    pump_->wake();
  }

  const pid_t process_ = getpid();
  const Buffer<Byte> mean_;
  std::optional<Buffer<Byte>> memory_;
  const std::shared_ptr<PayloadKernels> kernels_;
  std::map<std::pair<int32_t, int32_t>, nb::object> wires_;
  Flow flow_;
  std::shared_ptr<Pump> pump_;
};

}  // namespace

void bind_flow(nb::module_& m) {
  if (aegis_init() != 0) throw std::runtime_error("libaegis could not start");
  m.def("aegis128l", aegis128l, "key"_a, "nonce"_a, "header"_a, "body"_a);

  nb::enum_<Ending>(m, "Ending")
      .value("DONE", Ending::kDone)
      .value("LOST", Ending::kLost)
      .value("DAMAGE", Ending::kDamage);

  nb::class_<Wire>(m, "Wire")
      .def("__init__", construct_wire, "stream"_a, "ahead"_a, "keys"_a.none(), "sealed"_a, "peer_pid"_a)
      .def("counts",
           [](const Wire& w) { return std::tuple(+w.written, +w.arrived, +w.data_sent, +w.data_received, +w.heard); })
      .def_prop_ro(
          "ending",
          [](const Wire& w) { return w.ending == Ending::kNone ? std::nullopt : std::optional<Ending>(w.ending); })
      .def_prop_ro("problem", [](const Wire& w) { return w.ending == Ending::kNone ? "" : w.problem; })
      .def_rw("awaits_input", &Wire::awaits_input)
      .def_rw("awaits_output", &Wire::awaits_output);

  nb::class_<Pump>(m, "Pump")
      .def_prop_ro("bell", [](const Pump& pump) { return pump.news.descriptor(); })
      .def("fill_orders", &Pump::fill_orders, nb::call_guard<WithoutGil>());

  nb::class_<HeldFlow>(m, "Flow")
      .def(nb::init<std::shared_ptr<PayloadKernels>, nb::object, nb::callable, nb::bytes, int32_t, std::vector<double>,
                    decltype(Assignment::strips), int64_t, int64_t, double, double, double, int64_t,
                    std::optional<double>>(),
           "kernels"_a, "mean"_a, "allocate"_a, "round_id"_a, "seat"_a, "weights"_a, "strips"_a, "frame_bytes"_a,
           "window_bytes"_a, "keepalive"_a, "lead"_a, "hold"_a, "burst"_a, "uplink"_a.none())
      .def_prop_ro("has_long_orders", [](HeldFlow& held) { return held.flow().kernels().may_take_long(); })
      .def_prop_ro("shown_rate", [](HeldFlow& held) { return held.flow().shown_rate(); })
      .def_prop_ro("is_staged", [](HeldFlow& held) { return held.flow().is_staged(); })
      .def("vouch", [](HeldFlow& held, double until) { held.flow().vouch(until); })
      .def("staged", [](HeldFlow& held, int32_t strip) { return held.flow().staged(strip); })
      .def("awaited", [](HeldFlow& held, int32_t strip) { return held.flow().owner(strip).awaited(); })
      .def("received",
           [](HeldFlow& held, int32_t strip, int32_t seat) { return held.flow().owner(strip).guest(seat).received(); })
      .def("start_pump", &HeldFlow::start_pump)
      .def("advance", &HeldFlow::advance)
      .def("attach", &HeldFlow::attach)
      .def("detach", &HeldFlow::detach)
      .def("take_news", &HeldFlow::take_news)
      .def("stop", &HeldFlow::stop);

  m.def("may_borrow", may_borrow, "pid"_a);
}

}  // namespace p2pavg
