#include "engine.h"

#ifdef P2PAVG_HAVE_AVX2
#include <cpuid.h>
#endif

namespace p2pavg {
namespace {

void require_size(const std::string& what, int64_t size, int64_t wanted) {
  if (size == wanted) return;
  throw std::invalid_argument(what + " has " + std::to_string(size) + " bytes instead of " + std::to_string(wanted));
}

// Brings the weights' sum into [1/2, 1), so that no partial sum outgrows the inputs. Powers of two round nothing.
void rescale(std::vector<Part>& parts) {
  const auto divide_by_about = [&](double value) {
    const int exponent = std::ilogb(value) + 1;
    for (Part& part : parts) part.weight = std::ldexp(part.weight, -exponent);
  };
  double largest = 0, sum = 0;
  for (const Part& part : parts) largest = std::max(largest, part.weight);
  divide_by_about(largest);
  for (const Part& part : parts) sum += part.weight;
  divide_by_about(sum);
}

// Copies a piece whose memory is its wire form, and says whether it was one.
bool copy_verbatim(const Call& call, int32_t tensor, Range piece) {
  Byte* memory = call.binding.verbatim(tensor, piece);
  const int64_t at = piece.begin - call.range.begin;
  if (memory && call.op == Op::kEncode) {
    std::memcpy(call.out + at, memory, piece.size());
    return true;
  }
  if (memory && call.op == Op::kApply && call.alpha == 1 && call.binding.tensors()[tensor].shadow_count == 0) {
    std::memmove(memory, call.parts[0].wire + at, piece.size());
    return true;
  }
  return false;
}

}  // namespace

Call Call::check(const Binding& binding, size_t first_tensor) {
  return {Op::kCheck, binding, binding.layout().from(first_tensor), {}, 0, nullptr};
}

Call Call::encode(const Binding& binding, Range range, Span<Byte> out) {
  if (out.size < range.size()) require_size("the scratch buffer", out.size, range.size());
  return {Op::kEncode, binding, range, {}, 0, out.data};
}

Call Call::reduce(const Binding& binding, Range range, const std::vector<Contribution>& parts, Span<Byte> out) {
  if (parts.empty()) throw std::invalid_argument("a mean needs at least one part");
  require_size("the output", out.size, range.size());
  Call call = {Op::kReduce, binding, range, {}, 0, out.data};
  for (const auto& [wire, weight] : parts) {
    const std::string name = "part " + std::to_string(call.parts.size());
    if (!(weight > 0) || !std::isfinite(weight)) throw std::invalid_argument(name + " needs a finite, positive weight");
    if (wire) require_size(name, wire->size, range.size());
    if (!wire && !binding.has_all(range)) throw std::invalid_argument(name + " stands for tensors that aren't bound");
    call.parts.push_back({wire ? wire->data : nullptr, weight});
  }
  const StandardFloats standard;
  rescale(call.parts);
  return call;
}

Call Call::apply(const Binding& binding, Span<const Byte> staged, double alpha, size_t first_tensor) {
  const Range range = binding.layout().from(first_tensor);
  require_size("the staged result", staged.size, range.end);
  if (!(std::abs(alpha) <= Traits<float>::kMax)) throw std::invalid_argument("alpha must be finite");
  return {Op::kApply, binding, range, {{staged.data + range.begin, 1}}, alpha, nullptr};
}

std::vector<std::string> CpuEngine::variants() {
#ifdef P2PAVG_HAVE_AVX2
  unsigned eax, ebx, ecx, edx;  // older Clangs can't ask for F16C by name
  static const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (has_f16c && __builtin_cpu_supports("avx2")) return {"avx2", "portable"};
#endif
  return {"portable"};
}

CpuEngine::CpuEngine(const std::string& variant) : kernel_(run_portable) {
  const std::vector<std::string> known = variants();
  if (std::find(known.begin(), known.end(), variant) == known.end()) {
    throw std::invalid_argument("this CPU has no kernel named '" + variant + "'");
  }
#ifdef P2PAVG_HAVE_AVX2
  if (variant == "avx2") kernel_ = run_avx2;
#endif
}

std::optional<int32_t> CpuEngine::run(const Call& call) {
  const StandardFloats standard;
  const Layout& layout = call.binding.layout();
  Byte non_finite = 0;
  const Job job = {call.op,           call.binding.views(),
                   call.parts.data(), static_cast<int32_t>(call.parts.size()),
                   call.alpha,        call.op == Op::kCheck ? &non_finite : call.out};
  std::optional<int32_t> found;
  layout.each_piece(call.range, [&](int32_t tensor, Range piece) {
    if (found || call.skips(tensor) || copy_verbatim(call, tensor, piece)) return;
    layout.each_block(tensor, piece, call.range.begin, [&](const Block& block) {
      if (!non_finite) kernel_(job, &block, 1);
    });
    if (non_finite) found = tensor;
  });
  return found;
}

}  // namespace p2pavg
