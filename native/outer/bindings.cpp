// The outer step's passes for Python: it checks the tensors, cuts them into tasks, and runs those without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "outer/coded.h"
#include "outer/jobs.h"
#include "outer/threads.h"
#include "python.h"
#include "tensor.h"

using namespace nb::literals;

namespace p2pavg {
namespace {

constexpr int64_t kTaskValues = 64 * kBlockValues;

// It keeps the bytes alive.
class HeldCoded {
 public:
  HeldCoded(const Layout& layout, size_t tensor, nb::handle staged)
      : bytes_(staged), coded{layout.segments().at(tensor), bytes_.span().data} {
    if (bytes_.span().size != layout.whole().size()) throw std::invalid_argument("the mean doesn't fit its layout");
    if (coded.segment.dtype > Format::kFloat64) throw std::invalid_argument("the mean is neither fp32 nor fp64");
  }

 private:
  const Buffer<const Byte> bytes_;

 public:
  const Coded coded;
};

// A step, whose gradient may be some values of a mean in wire form.
struct StepTask : SgdStep {
  const Coded* coded;
  int64_t first;
};

using Dense = nb::ndarray<nb::c_contig>;
using Piece = std::tuple<Dense, Dense, Dense, Format>;  // as in Difference
using Stretch = std::tuple<size_t, int64_t, int64_t>;   // a piece's number, and where in it that starts and stops
using Settings = std::tuple<double, double, double, double, bool, bool>;
using Gradient = std::variant<const HeldCoded*, Dense>;
using Step = std::tuple<Dense, Gradient, std::optional<Dense>, Dense, std::optional<Dense>, Settings>;  // as in SgdStep

Format wide(Format dtype) { return dtype == Format::kFloat64 ? dtype : Format::kFloat32; }

Byte* memory_of(const std::optional<Dense>& tensor, Format dtype, size_t values) {
  if (!tensor) return nullptr;
  if (!is_in(-1, *tensor) || dtype_of(*tensor) != dtype || tensor->size() != values || (values && !tensor->data())) {
    throw std::invalid_argument("the tensors must be in host memory, all of one size, and all fp32 or all fp64");
  }
  return static_cast<Byte*>(tensor->data());
}

template <class T>
T* at(T* memory, Format dtype, int64_t index) {
  return memory ? memory + index * value_bytes(dtype) : nullptr;
}

SgdStep part_of(const SgdStep& step, int64_t first, int64_t most) {
  const auto from = [&](auto* memory) { return at(memory, step.dtype, first); };
  return {from(step.values),
          from(step.gradient),
          from(step.buffer),
          from(step.new_values),
          from(step.new_buffer),
          std::min(most, step.count - first),
          step.dtype,
          step.settings};
}

// Parameters may be views of one another, and then the order of their steps matters.
bool write_to_same_memory(const std::vector<StepTask>& tasks) {
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges;
  for (const SgdStep& task : tasks) {
    for (const Byte* memory : {task.new_values, task.new_buffer}) {
      const auto begin = reinterpret_cast<uintptr_t>(memory);
      if (memory) ranges.emplace_back(begin, begin + task.count * value_bytes(task.dtype));
    }
  }
  std::sort(ranges.begin(), ranges.end());
  return std::adjacent_find(ranges.begin(), ranges.end(), [](auto a, auto b) { return a.second > b.first; }) !=
         ranges.end();
}

template <class Task, class F>
void run(const std::vector<Task>& tasks, size_t threads, F work) {
  int64_t bytes = 0;
  for (const Task& task : tasks) bytes += task.count * value_bytes(wide(task.dtype));
  std::optional<WithoutGil> released;
  if (bytes >= kBytesWorthReleasingTheGil) released.emplace();
  share_out(tasks.size(), threads, work);
}

class OuterEngine {
 public:
  explicit OuterEngine(const std::string& variant) : codecs_(CpuEngine(variant).kernel()) {
#ifdef P2PAVG_HAVE_AVX2
    if (variant == "avx2") kernels_ = kAvx2Outer;
#endif
  }

  // Returns each span's sum of squares, and their digests in a row.
  std::pair<std::vector<double>, nb::bytes> subtract(const std::vector<Piece>& pieces,
                                                     const std::vector<Stretch>& spans, size_t threads) const {
    std::vector<Difference> wholes, tasks;
    for (const auto& [shared, launched, update, dtype] : pieces) {
      const Format real = wide(dtype);
      const size_t size = shared.size();
      wholes.push_back({memory_of(shared, real, size), memory_of(launched, real, size), memory_of(update, real, size),
                        static_cast<int64_t>(size), dtype});
    }
    for (const auto& [number, start, stop] : spans) {
      if (number >= wholes.size() || start < 0 || start > stop || stop > wholes[number].count) {
        throw std::invalid_argument("a span lies outside its piece");
      }
      const Difference& whole = wholes[number];
      const Format real = wide(whole.dtype);
      tasks.push_back({at(whole.shared, real, start), at(whole.launched, real, start), at(whole.update, real, start),
                       stop - start, whole.dtype});
    }
    std::vector<double> squares(tasks.size());
    std::vector<uint64_t> digests(tasks.size());
    run(tasks, threads, [&](size_t task) {
      const Measures measures = kernels_.subtract(tasks[task]);
      squares[task] = measures.squares;
      digests[task] = measures.digest;
    });
    return {squares, nb::bytes(digests.data(), digests.size() * sizeof(uint64_t))};
  }

  void step(const std::vector<Step>& steps, size_t threads) const {
    std::vector<StepTask> tasks;
    for (const auto& [values, gradient, buffer, new_values, new_buffer, given] : steps) {
      const Format dtype = wide(dtype_of(values).value_or(Format::kFloat32));
      const size_t size = values.size();
      const auto settings = std::apply([](auto... each) { return SgdSettings{each...}; }, given);
      const Coded* coded = gradient.index() == 0 ? checked(std::get<0>(gradient), dtype, size) : nullptr;
      const SgdStep whole = {memory_of(values, dtype, size),
                             coded ? coded->verbatim() : memory_of(std::get<Dense>(gradient), dtype, size),
                             settings.momentum != 0 ? memory_of(buffer, dtype, size) : nullptr,
                             memory_of(new_values, dtype, size),
                             memory_of(new_buffer, dtype, size),
                             static_cast<int64_t>(size),
                             dtype,
                             settings};
      for (int64_t first = 0; first < whole.count; first += kTaskValues) {
        tasks.push_back({part_of(whole, first, kTaskValues), coded, first});
      }
    }
    run(tasks, threads > 1 && write_to_same_memory(tasks) ? 1 : threads, [&](size_t task) { take(tasks[task]); });
  }

  // out = values[start::stride]
  void decode(const HeldCoded& mean, int64_t start, int64_t stride, const Dense& out) const {
    const Segment& segment = mean.coded.segment;
    if (start < 0 || stride < 1) throw std::invalid_argument("a start is at least 0, and a stride at least 1");
    const int64_t count = start < segment.values ? (segment.values - start - 1) / stride + 1 : 0;
    const int64_t width = value_bytes(segment.dtype);
    Byte* into = memory_of(out, segment.dtype, count);
    std::optional<WithoutGil> released;
    if (count * width >= kBytesWorthReleasingTheGil) released.emplace();
    const StandardFloats standard;
    BlockRoom block;
    for (int64_t done = 0; done < count;) {
      const int64_t next = start + done * stride, first = next - next % kBlockValues;
      const int64_t last = first + mean.coded.decode(codecs_, first, block.bytes) - 1;
      const int64_t found = (last - next) / stride + 1, run = stride == 1 ? found : 1;
      for (int64_t i = 0; i < found; i += run) {
        std::memcpy(into + (done + i) * width, block.bytes + (next - first + i * stride) * width, run * width);
      }
      done += found;
    }
  }

 private:
  struct alignas(64) BlockRoom {
    Byte bytes[kBlockValues * sizeof(double)];
  };

  static const Coded* checked(const HeldCoded* mean, Format dtype, size_t values) {
    if (mean && mean->coded.segment.dtype == dtype && mean->coded.segment.values == static_cast<int64_t>(values)) {
      return &mean->coded;
    }
    throw std::invalid_argument("the mean has another size or dtype than its parameter");
  }

  void take(const StepTask& task) const {
    if (task.gradient) return kernels_.step(task);
    BlockRoom block;
    for (int64_t first = 0; first < task.count; first += kBlockValues) {
      SgdStep step = part_of(task, first, task.coded->decode(codecs_, task.first + first, block.bytes));
      step.gradient = block.bytes;
      kernels_.step(step);
    }
  }

  Kernel codecs_;
  OuterKernels kernels_ = kPortableOuter;
};

}  // namespace

void bind_outer(nb::module_& m) {
  nb::class_<HeldCoded>(m, "Coded")
      .def(nb::init<const Layout&, size_t, nb::handle>(), "layout"_a, "tensor"_a, "staged"_a);
  nb::class_<OuterEngine>(m, "OuterEngine")
      .def(nb::init<const std::string&>(), "variant"_a)
      .def("subtract", &OuterEngine::subtract, "pieces"_a.noconvert(), "spans"_a, "threads"_a)
      .def("step", &OuterEngine::step, "steps"_a.noconvert(), "threads"_a)
      .def("decode", &OuterEngine::decode, "mean"_a, "start"_a, "stride"_a, "out"_a.noconvert());
}

}  // namespace p2pavg
