// What the pipeline needs of an accelerator. The rules are CUDA's, and host_device.h keeps them with threads.
#pragma once

#include <memory>

#include "kernels/job.h"

namespace p2pavg {

class Event {
 public:
  virtual ~Event() = default;
  // Blocks until the work before its latest record is done.
  virtual void synchronize() = 0;
};

// Calls queue their work and return. A stream's work runs in order, and different streams' in any order.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void upload(Byte* to_device, const Byte* from_pinned, int64_t bytes) = 0;
  virtual void download(Byte* to_pinned, const Byte* from_device, int64_t bytes) = 0;
  // All that the job and the blocks point to is device memory.
  virtual void launch(const Job& job, const Block* blocks, int count) = 0;
  virtual void record(Event& event) = 0;
  // Later work waits for the event as it is recorded now. Recording it again doesn't change that.
  virtual void wait(Event& event) = 0;
  virtual void synchronize() = 0;
};

// Failures are thrown as std::runtime_error.
class Device {
 public:
  virtual ~Device() = default;
  // Its CUDA index, or -1 if its memory is the host's.
  virtual int memory() const = 0;
  virtual std::shared_ptr<Byte> allocate(int64_t bytes) = 0;
  virtual std::shared_ptr<Byte> allocate_pinned(int64_t bytes) = 0;
  virtual std::unique_ptr<Stream> make_stream() = 0;
  virtual std::unique_ptr<Event> make_event() = 0;
  // Records on a stream that belongs to the caller, given by its raw handle.
  virtual void record_on(uintptr_t stream, Event& event) = 0;
};

// The one symbol that the CUDA library exports.
using OpenDevice = Device* (*)(int index);
constexpr const char* kOpenDeviceSymbol = "p2pavg_open_device";

}  // namespace p2pavg
