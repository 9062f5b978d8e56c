// Tensors from Python, which come in through DLPack, and the calls that Python makes on them.
#pragma once

#include <deque>

#include "flow/workshop.h"
#include "python.h"
#include "tensor.h"

namespace p2pavg {

using Tensor = nb::ndarray<>;

inline std::vector<std::optional<Array>> describe(int memory, const std::vector<std::optional<Tensor>>& tensors) {
  std::vector<std::optional<Array>> arrays(tensors.size());
  for (int32_t i = 0; i < static_cast<int32_t>(tensors.size()); ++i) {
    if (!tensors[i]) continue;
    const Tensor& tensor = *tensors[i];
    const std::optional<Format> dtype = dtype_of(tensor);
    if (!dtype) throw TensorError(i, "has an unsupported dtype");
    if (!is_in(memory, tensor)) throw TensorError(i, "is on another device than its kernel");
    arrays[i] = {static_cast<Byte*>(tensor.data()), *dtype, {}};
    for (size_t d = 0; d < tensor.ndim(); ++d) {
      arrays[i]->dims.push_back({static_cast<int64_t>(tensor.shape(d)), tensor.stride(d) * value_bytes(*dtype)});
    }
  }
  return arrays;
}

struct Parts {
  std::deque<Buffer<const Byte>> buffers;
  std::vector<Contribution> contributions;

  // A part that is None stands for the bound tensors.
  Parts(nb::sequence parts, const std::vector<double>& weights) {
    if (nb::len(parts) != weights.size()) throw std::invalid_argument("parts and weights differ in number");
    for (size_t i = 0; i < weights.size(); ++i) {
      const nb::object part = parts[i];
      contributions.push_back({std::nullopt, weights[i]});
      if (!part.is_none()) contributions.back().wire = buffers.emplace_back(part).span();
    }
  }
};

// Tensors tied to the engine that works on them. It keeps their storage alive.
class Bound {
 public:
  Bound(std::shared_ptr<Engine> engine, std::shared_ptr<const Layout> layout,
        std::vector<std::optional<Tensor>> tensors)
      : engine_(std::move(engine)),
        is_inline_(dynamic_cast<CpuEngine*>(engine_.get())),
        tensors_(std::move(tensors)),
        binding_(std::move(layout), describe(engine_->memory(), tensors_)) {}

  std::optional<int32_t> find_non_finite(size_t first) { return run(Call::check(binding_, first)); }

  void encode(int64_t lo, int64_t hi, nb::handle scratch) {
    const Buffer<Byte> out(scratch);
    run(Call::encode(binding_, binding_.layout().chunks(lo, hi), out.span()));
  }

  void reduce(int64_t lo, int64_t hi, nb::sequence parts, const std::vector<double>& weights, nb::handle output) {
    const Parts given(parts, weights);
    const Buffer<Byte> out(output);
    run(Call::reduce(binding_, binding_.layout().chunks(lo, hi), given.contributions, out.span()));
  }

  void apply(nb::handle staged, double alpha, size_t first) {
    const Buffer<const Byte> in(staged);
    run(Call::apply(binding_, in.span(), alpha, first));
  }

 private:
  friend class PayloadKernels;

  const Byte* verbatim(Range range) const {
    const Byte* memory = nullptr;
    binding_.layout().each_piece(range, [&](int32_t tensor, Range piece) {
      if (piece.size() == range.size()) memory = binding_.verbatim(tensor, piece);
    });
    return memory;
  }

  std::optional<int32_t> run(const Call& call) {
    const int64_t bytes = call.range.size() * std::max<int64_t>(call.parts.size(), 1);
    if (is_inline_ && bytes < kBytesWorthReleasingTheGil) return engine_->run(call);
    const WithoutGil released;
    return engine_->run(call);
  }

  std::shared_ptr<Engine> engine_;
  bool is_inline_;
  std::vector<std::optional<Tensor>> tensors_;
  Binding binding_;
};

// All of a payload's tensors, whatever their devices, for a flow to encode and reduce without the GIL.
class PayloadKernels final : public Kernels {
 public:
  // Unless the reducer is the only holder, it has no tensors, and gets this member's part in wire form like any other.
  PayloadKernels(std::vector<std::shared_ptr<Bound>> holders, std::shared_ptr<Bound> reducer)
      : holders_(std::move(holders)), reducer_(std::move(reducer)) {}

  // For a member whose tensors are elsewhere, and whose part comes in wire form.
  PayloadKernels(nb::memoryview encoded, std::shared_ptr<Bound> reducer) : reducer_(std::move(reducer)) {
    if (encoded_.emplace(encoded).span().size != layout().whole().size()) {
      throw std::invalid_argument("the encoded part has another size than its layout");
    }
  }

  const Layout& layout() const { return reducer_->binding_.layout(); }

  bool may_take_long() const override {
    const auto on_device = [](const std::shared_ptr<Bound>& bound) { return !bound->is_inline_; };
    return on_device(reducer_) || std::any_of(holders_.begin(), holders_.end(), on_device) ||
           layout().chunk_bytes() > kLargestBriefChunk;
  }

  const Byte* run(const Order& order) override {
    const Range range = layout().chunks(order.lo, order.hi);
    if (order.parts.empty()) return encode(range, order.room);
    reduce(range, order.parts, order.room);
    return order.room.data;
  }

  void reduce(Range range, std::vector<Contribution> parts, Span<Byte> out) {
    std::unique_ptr<Byte[]> scratch;
    for (Contribution& part : parts) {
      if (!part.wire && encoded_) part.wire = {encode(range, {}), range.size()};
      if (part.wire || holders_.empty() || holders_[0] == reducer_) continue;
      if (!scratch) scratch.reset(new Byte[range.size()]);
      part.wire = {encode(range, {scratch.get(), range.size()}), range.size()};
    }
    reducer_->engine_->run(Call::reduce(reducer_->binding_, range, parts, out));
  }

 private:
  static constexpr int64_t kLargestBriefChunk = 8 << 20;

  const Byte* encode(Range range, Span<Byte> room) {
    if (encoded_) return encoded_->span().data + range.begin;
    for (const auto& holder : holders_) {
      if (const Byte* memory = holder->is_inline_ ? holder->verbatim(range) : nullptr) return memory;
      holder->engine_->run(Call::encode(holder->binding_, range, room));
    }
    return room.data;
  }

  std::vector<std::shared_ptr<Bound>> holders_;
  std::shared_ptr<Bound> reducer_;
  std::optional<Buffer<const Byte>> encoded_;
};

}  // namespace p2pavg
