// Python's buffers and its lock, as C++ objects.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include "engine.h"

namespace nb = nanobind;

namespace p2pavg {

// Beside a busy Python thread, getting the GIL back takes 5 ms: far longer than this much work does.
constexpr int64_t kBytesWorthReleasingTheGil = 128 << 10;

template <class T>
class Buffer {
 public:
  explicit Buffer(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, std::is_const_v<T> ? PyBUF_SIMPLE : PyBUF_WRITABLE) != 0) {
      throw nb::python_error();
    }
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&buffer_); }

  Span<T> span() const { return {static_cast<T*>(buffer_.buf), buffer_.len}; }

 private:
  Py_buffer buffer_;
};

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // The interpreter is exiting, and ends daemon threads by unwinding them. Through C++, that aborts the process.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace p2pavg
