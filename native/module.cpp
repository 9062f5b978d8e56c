// p2pavg._native. Tensors come in through DLPack and wire bytes through the buffer protocol: nothing here knows torch.
#include <dlfcn.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bound.h"
#include "device/host_device.h"
#include "device/pipeline.h"

using namespace nb::literals;

namespace p2pavg {

void bind_flow(nb::module_& m);
void bind_outer(nb::module_& m);

namespace {

// The library stays loaded for good: the device's code is in it.
std::shared_ptr<Engine> cuda_pipeline(const std::string& path, int index) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* open_device = library ? dlsym(library, kOpenDeviceSymbol) : nullptr;
  if (!open_device) throw std::runtime_error(dlerror());
  const WithoutGil released;
  return std::make_shared<Pipeline>(std::unique_ptr<Device>(reinterpret_cast<OpenDevice>(open_device)(index)));
}

std::shared_ptr<Engine> host_pipeline(bool lazy, int64_t batch_bytes) {
  HostOptions options;
  options.lazy = lazy;
  return std::make_shared<Pipeline>(make_host_device(options), batch_bytes);
}

void bind_layout(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("FLOAT32", Format::kFloat32)
      .value("FLOAT64", Format::kFloat64)
      .value("FLOAT16", Format::kFloat16)
      .value("BFLOAT16", Format::kBFloat16)
      .value("SCALED16", Format::kScaled16)
      .value("UNIFORM8", Format::kUniform8)
      .value("QUANTILE8", Format::kQuantile8)
      .value("BLOCKWISE8", Format::kBlockwise8)
      .value("BLOCKWISE4", Format::kBlockwise4);

  const auto construct = [](Layout* self, const std::vector<std::tuple<int64_t, Format, Format>>& tensors,
                            int64_t chunk_bytes) {
    std::vector<Segment> segments;
    for (const auto& [values, dtype, format] : tensors) segments.push_back({values, dtype, format});
    new (self) Layout(std::move(segments), chunk_bytes);
  };
  nb::class_<Layout>(m, "Layout")
      .def("__init__", construct, "tensors"_a, "chunk_bytes"_a)
      .def_prop_ro("chunk_bytes", &Layout::chunk_bytes)
      .def_prop_ro("offsets", &Layout::offsets);
}

void bind_engines(nb::module_& m) {
  nb::class_<Engine>(m, "Engine").def("mark", &Engine::mark, "stream"_a);
  nb::class_<CpuEngine, Engine>(m, "CpuEngine")
      .def(nb::init<const std::string&>(), "variant"_a)
      .def_static("variants", &CpuEngine::variants);

  m.def("cuda_pipeline", cuda_pipeline, "path"_a, "index"_a);
  m.def("host_pipeline", host_pipeline, "lazy"_a, "batch_bytes"_a);

  nb::class_<Bound>(m, "Bound")
      .def(nb::init<std::shared_ptr<Engine>, std::shared_ptr<const Layout>, std::vector<std::optional<Tensor>>>(),
           "engine"_a, "layout"_a, "tensors"_a.noconvert())
      .def("find_non_finite", &Bound::find_non_finite, "first"_a = 0)
      .def("encode", &Bound::encode, "lo"_a, "hi"_a, "scratch"_a)
      .def("reduce", &Bound::reduce, "lo"_a, "hi"_a, "parts"_a, "weights"_a, "out"_a)
      .def("apply", &Bound::apply, "staged"_a, "alpha"_a, "first"_a = 0);

  const auto reduce = [](PayloadKernels& kernels, int64_t lo, int64_t hi, nb::sequence parts,
                         const std::vector<double>& weights, nb::handle output) {
    const Parts given(parts, weights);
    const Buffer<Byte> out(output);
    const WithoutGil released;
    kernels.reduce(kernels.layout().chunks(lo, hi), given.contributions, out.span());
  };
  nb::class_<PayloadKernels>(m, "Kernels")
      // First, or the other would make a Python object of each byte before it declines.
      .def(nb::init<nb::memoryview, std::shared_ptr<Bound>>(), "holders"_a, "reducer"_a)
      .def(nb::init<std::vector<std::shared_ptr<Bound>>, std::shared_ptr<Bound>>(), "holders"_a, "reducer"_a)
      .def("reduce", reduce, "lo"_a, "hi"_a, "parts"_a, "weights"_a, "out"_a);
}

void bind_errors(nb::module_& m) {
  PyObject* type = PyErr_NewException("p2pavg._native.TensorError", PyExc_ValueError, nullptr);
  m.attr("TensorError") = nb::handle(type);
  const auto translate = [](const std::exception_ptr& thrown, void* type) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TensorError& error) {
      PyErr_SetObject(static_cast<PyObject*>(type), nb::make_tuple(error.tensor, error.what()).ptr());
    }
  };
  nb::register_exception_translator(translate, type);
}

}  // namespace
}  // namespace p2pavg

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // daemon threads rightly hold payloads when the interpreter exits
  p2pavg::bind_layout(m);
  p2pavg::bind_engines(m);
  p2pavg::bind_flow(m);
  p2pavg::bind_outer(m);
  p2pavg::bind_errors(m);
}
