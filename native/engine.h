// An engine runs the block kernel over a range of chunks: on the calling thread, or through a device's pipeline.
#pragma once

#include <cfenv>

#include "binding.h"
#include "kernels/variants.h"

namespace p2pavg {

template <class T>
struct Span {
  T* data;
  int64_t size;
};

struct Contribution {
  std::optional<Span<const Byte>> wire;  // absent for the binding's own tensors
  double weight;
};

// A checked request. Its wire buffers all start at range.begin.
struct Call {
  Op op;
  const Binding& binding;
  Range range;
  std::vector<Part> parts;
  double alpha;
  Byte* out;

  static Call check(const Binding& binding, size_t first_tensor = 0);
  static Call encode(const Binding& binding, Range range, Span<Byte> out);
  static Call reduce(const Binding& binding, Range range, const std::vector<Contribution>& parts, Span<Byte> out);
  static Call apply(const Binding& binding, Span<const Byte> staged, double alpha, size_t first_tensor = 0);

  bool skips(int32_t tensor) const {
    return op != Op::kReduce && (!binding.has(tensor) || (op == Op::kApply && binding.is_hidden(tensor)));
  }
};

class Engine {
 public:
  virtual ~Engine() = default;
  // The CUDA device whose memory it works on, or -1 for the host's.
  virtual int memory() const = 0;
  // Makes later calls wait for the work that is now queued on one of the caller's streams.
  virtual void mark(uintptr_t stream) = 0;
  // Returns when the work is done. For a check, the result is the first tensor with a non-finite value.
  virtual std::optional<int32_t> run(const Call& call) = 0;
};

class CpuEngine final : public Engine {
 public:
  // The variants that this CPU can run, the fastest first.
  static std::vector<std::string> variants();

  explicit CpuEngine(const std::string& variant);
  Kernel kernel() const { return kernel_; }
  int memory() const override { return -1; }
  void mark(uintptr_t) override {}
  std::optional<int32_t> run(const Call& call) override;

 private:
  Kernel kernel_;
};

// torch.set_flush_denormal() would otherwise make one replica decode other bits than the rest.
class StandardFloats {
 public:
  StandardFloats() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloats() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace p2pavg
