// Runs calls on a device. A call is cut into batches, and each batch passes through one slot of a ring:
//
//   calling thread  copies its input to the slot's pinned buffer
//   upload stream   copies that to the slot's device buffer         and records `uploaded`
//   compute stream  waits for `uploaded`, runs the kernel           and records `computed`
//   download stream waits for `computed`, copies the output back    and records `downloaded`
//   calling thread  waits for `downloaded` and takes the output, once it needs the slot again or the call ends
//
// So three batches are in flight at once, and only wire bytes cross the bus.
#pragma once

#include <array>
#include <mutex>

#include "device/device.h"
#include "engine.h"

namespace p2pavg {

class Pipeline final : public Engine {
 public:
  static constexpr int64_t kDefaultBatchBytes = 2 << 20;

  // `batch_bytes` bounds a batch's input and output together, unless one block needs more.
  explicit Pipeline(std::unique_ptr<Device> device, int64_t batch_bytes = kDefaultBatchBytes);

  int memory() const override { return device_->memory(); }
  void mark(uintptr_t stream) override;
  std::optional<int32_t> run(const Call& call) override;

 private:
  static constexpr int kSlots = 3;

  // A pinned buffer and its twin on the device. It only grows, because freeing either waits for the whole device.
  struct Twin {
    std::shared_ptr<Byte> pinned, device;
    int64_t capacity = 0;
  };

  struct Slot {
    Twin memory;
    std::unique_ptr<Event> uploaded, computed, downloaded;
  };

  class Run;

  void reserve(Twin& twin, int64_t bytes);
  void upload_views(const Binding& binding);
  void drain() noexcept;

  const std::unique_ptr<Device> device_;
  const int64_t batch_bytes_;

  std::mutex run_mutex_;
  std::array<Slot, kSlots> ring_;
  Twin tables_;
  Views views_{};  // in tables_
  uint64_t views_id_ = 0;

  std::mutex mark_mutex_;
  std::unique_ptr<Event> marked_;

  std::unique_ptr<Stream> upload_, compute_, download_;
};

}  // namespace p2pavg
