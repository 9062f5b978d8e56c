// A tensor's dtype and device, as DLPack tells them.
#pragma once

#include <nanobind/ndarray.h>

#include "python.h"

namespace p2pavg {

template <class... Options>
std::optional<Format> dtype_of(const nb::ndarray<Options...>& tensor) {
  const auto is = [&](nb::dlpack::dtype_code code, uint8_t bits) {
    return tensor.dtype() == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(nb::dlpack::dtype_code::Float, 32)) return Format::kFloat32;
  if (is(nb::dlpack::dtype_code::Float, 64)) return Format::kFloat64;
  if (is(nb::dlpack::dtype_code::Float, 16)) return Format::kFloat16;
  if (is(nb::dlpack::dtype_code::Bfloat, 16)) return Format::kBFloat16;
  return std::nullopt;
}

template <class... Options>
bool is_in(int memory, const nb::ndarray<Options...>& tensor) {
  const int type = tensor.device_type();
  if (memory < 0) return type == nb::device::cpu::value || type == nb::device::cuda_host::value;
  return type == nb::device::cuda::value && tensor.device_id() == memory;
}

}  // namespace p2pavg
