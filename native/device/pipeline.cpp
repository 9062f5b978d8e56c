#include "device/pipeline.h"

#include <utility>

namespace p2pavg {
namespace {

constexpr int64_t kMostBlocks = 2048;  // in a batch
constexpr int64_t kLargestBlockBytes = kBlockValues * sizeof(double);

constexpr int64_t aligned(int64_t bytes) { return (bytes + 255) / 256 * 256; }

template <class T>
int64_t bytes_of(const std::vector<T>& items) {
  return static_cast<int64_t>(items.size() * sizeof(T));
}

// Lays arrays one after another in a pinned buffer, and says where each will be on the device.
class Packer {
 public:
  Packer(Byte* pinned, Byte* device) : pinned_(pinned), device_(device) {}

  template <class T>
  const T* add(const T* items, int64_t bytes) {
    if (bytes > 0) std::memcpy(pinned_ + size_, items, bytes);
    const T* address = reinterpret_cast<const T*>(device_ + size_);
    size_ += aligned(bytes);
    return address;
  }

  template <class T>
  const T* add(const std::vector<T>& items) {
    return add(items.data(), bytes_of(items));
  }

  int64_t size() const { return size_; }

 private:
  Byte *pinned_, *device_;
  int64_t size_ = 0;
};

// Blocks whose wire bytes are consecutive. Their offsets count from wire.begin.
struct Batch {
  std::vector<Block> blocks;
  Range wire{};
  Range output{};  // in its slot
};

}  // namespace

// The state of one call.
class Pipeline::Run {
 public:
  Run(Pipeline& pipeline, const Call& call) : p_(pipeline), call_(call) {
    const int64_t buffers = static_cast<int64_t>(call.parts.size()) + 1;
    const int64_t share = std::max(p_.batch_bytes_ / buffers / 256 * 256, kLargestBlockBytes);
    wire_limit_ = call.op == Op::kCheck ? call.range.size() : share;
    const int64_t tables = aligned(kMostBlocks * sizeof(Block)) + aligned(bytes_of(call.parts));
    for (Slot& slot : p_.ring_) p_.reserve(slot.memory, tables + buffers * share);
  }

  std::optional<int32_t> finish() {
    const Layout& layout = call_.binding.layout();
    layout.each_piece(call_.range, [&](int32_t tensor, Range piece) {
      if (call_.skips(tensor)) return;
      layout.each_block(tensor, piece, call_.range.begin, [&](const Block& block) { add(block); });
    });
    submit();
    while (collected_ < submitted_) collect();
    return found_;
  }

 private:
  void add(Block block) {
    const bool follows = block.wire == next_.wire.end;
    const bool fits = next_.wire.size() + block.wire_bytes() <= wire_limit_;
    if (!follows || !fits || static_cast<int64_t>(next_.blocks.size()) == kMostBlocks) submit();
    if (next_.blocks.empty()) next_.wire.begin = block.wire;
    next_.wire.end = block.wire + block.wire_bytes();
    block.wire -= next_.wire.begin;
    next_.blocks.push_back(block);
  }

  void submit() {
    if (next_.blocks.empty()) return;
    if (submitted_ - collected_ == kSlots) collect();
    Slot& slot = p_.ring_[submitted_ % kSlots];
    Batch& batch = in_flight_[submitted_++ % kSlots] = std::exchange(next_, {});
    Byte *pinned = slot.memory.pinned.get(), *device = slot.memory.device.get();

    Packer input(pinned, device);
    std::vector<Part> parts = call_.parts;
    for (Part& part : parts) {
      if (part.wire) part.wire = input.add(part.wire + batch.wire.begin, batch.wire.size());
    }
    const Part* device_parts = input.add(parts);
    const Block* device_blocks = input.add(batch.blocks);
    batch.output = {input.size(), input.size() + output_bytes(batch)};
    Byte* out = device + batch.output.begin;
    const Job job = {call_.op, p_.views_, device_parts, static_cast<int32_t>(parts.size()), call_.alpha, out};

    p_.upload_->upload(device, pinned, input.size());
    p_.upload_->record(*slot.uploaded);
    p_.compute_->wait(*slot.uploaded);
    p_.compute_->launch(job, device_blocks, static_cast<int>(batch.blocks.size()));
    p_.compute_->record(*slot.computed);
    p_.download_->wait(*slot.computed);
    if (batch.output.size() > 0) p_.download_->download(pinned + batch.output.begin, out, batch.output.size());
    p_.download_->record(*slot.downloaded);
  }

  int64_t output_bytes(const Batch& batch) const {
    if (call_.op == Op::kCheck) return static_cast<int64_t>(batch.blocks.size());
    return call_.op == Op::kApply ? 0 : batch.wire.size();
  }

  void collect() {
    Slot& slot = p_.ring_[collected_ % kSlots];
    const Batch& batch = in_flight_[collected_++ % kSlots];
    slot.downloaded->synchronize();
    const Byte* output = slot.memory.pinned.get() + batch.output.begin;
    if (call_.op == Op::kCheck) {
      for (size_t i = 0; i < batch.blocks.size() && !found_; ++i) {
        if (output[i]) found_ = batch.blocks[i].tensor;
      }
    } else if (batch.output.size() > 0) {
      std::memcpy(call_.out + batch.wire.begin, output, batch.output.size());
    }
  }

  Pipeline& p_;
  const Call& call_;
  int64_t wire_limit_;
  Batch next_;
  std::array<Batch, kSlots> in_flight_;
  int64_t submitted_ = 0, collected_ = 0;
  std::optional<int32_t> found_;
};

Pipeline::Pipeline(std::unique_ptr<Device> device, int64_t batch_bytes)
    : device_(std::move(device)),
      batch_bytes_(batch_bytes),
      marked_(device_->make_event()),
      upload_(device_->make_stream()),
      compute_(device_->make_stream()),
      download_(device_->make_stream()) {
  for (Slot& slot : ring_) slot = {{}, device_->make_event(), device_->make_event(), device_->make_event()};
}

// Only kernels touch the tensors, so only their stream has to wait.
void Pipeline::mark(uintptr_t stream) {
  const std::lock_guard lock(mark_mutex_);
  device_->record_on(stream, *marked_);
  compute_->wait(*marked_);
}

std::optional<int32_t> Pipeline::run(const Call& call) {
  const std::lock_guard lock(run_mutex_);
  try {
    Run run(*this, call);
    if (views_id_ != call.binding.id()) upload_views(call.binding);
    return run.finish();
  } catch (...) {
    drain();
    throw;
  }
}

void Pipeline::reserve(Twin& twin, int64_t bytes) {
  if (bytes <= twin.capacity) return;
  const int64_t capacity = bytes + bytes / 8;
  twin = {device_->allocate_pinned(capacity), device_->allocate(capacity), capacity};
}

void Pipeline::upload_views(const Binding& binding) {
  views_id_ = 0;
  reserve(tables_, aligned(bytes_of(binding.tensors())) + aligned(bytes_of(binding.dims())) +
                       aligned(bytes_of(binding.shadows())));
  Packer tables(tables_.pinned.get(), tables_.device.get());
  views_ = {tables.add(binding.tensors()), tables.add(binding.dims()), tables.add(binding.shadows())};
  if (tables.size() > 0) upload_->upload(tables_.device.get(), tables_.pinned.get(), tables.size());
  upload_->synchronize();  // a call with no batches would return while the pinned buffer is still being read
  views_id_ = binding.id();
}

// After a failure, nothing may still be using the ring or the tensors.
void Pipeline::drain() noexcept {
  for (Stream* stream : {upload_.get(), compute_.get(), download_.get()}) {
    try {
      stream->synchronize();
    } catch (const std::runtime_error&) {
      // The first failure is the one to report.
    }
  }
}

}  // namespace p2pavg
