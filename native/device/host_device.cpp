#include "device/host_device.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "engine.h"

namespace p2pavg {
namespace {

// Tasks that one thread runs in order. A position is the number of tasks pushed so far.
class Queue {
 public:
  void push(std::function<void()> task, bool lazy) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    ++pushed_;
    if (!lazy) wanted_ = pushed_;
    changed_.notify_all();
  }

  int64_t position() {
    const std::lock_guard lock(mutex_);
    return pushed_;
  }

  void reach(int64_t position) {
    std::unique_lock lock(mutex_);
    wanted_ = std::max(wanted_, position);
    changed_.notify_all();
    changed_.wait(lock, [&] { return closed_ || done_ >= position; });
  }

  void serve() {
    const StandardFloats standard;
    while (const std::function<void()> task = pop()) {
      task();
      const std::lock_guard lock(mutex_);
      ++done_;
      changed_.notify_all();
    }
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    tasks_.clear();
    changed_.notify_all();
  }

 private:
  std::function<void()> pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || done_ < wanted_; });
    if (closed_) return nullptr;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  int64_t pushed_ = 0, wanted_ = 0, done_ = 0;
  bool closed_ = false;
};

struct HostEvent final : Event {
  std::shared_ptr<Queue> queue;
  int64_t position = 0;

  void synchronize() override {
    if (queue) queue->reach(position);
  }
};

class HostStream final : public Stream {
 public:
  explicit HostStream(HostOptions options) : options_(std::move(options)), thread_([this] { queue_->serve(); }) {}

  ~HostStream() override {
    queue_->close();
    thread_.join();
  }

  void upload(Byte* to, const Byte* from, int64_t bytes) override {
    push(Stage::kUpload, [=] { std::memcpy(to, from, bytes); });
  }

  void download(Byte* to, const Byte* from, int64_t bytes) override {
    push(Stage::kDownload, [=] { std::memcpy(to, from, bytes); });
  }

  void launch(const Job& job, const Block* blocks, int count) override {
    push(Stage::kKernel, [=, kernel = options_.kernel] { kernel(job, blocks, count); });
  }

  void record(Event& event) override {
    static_cast<HostEvent&>(event).queue = queue_;
    static_cast<HostEvent&>(event).position = queue_->position();
  }

  void wait(Event& event) override {
    queue_->push([as_recorded = static_cast<HostEvent&>(event)]() mutable { as_recorded.synchronize(); },
                 options_.lazy);
  }

  void synchronize() override { queue_->reach(queue_->position()); }

 private:
  void push(Stage stage, std::function<void()> work) {
    options_.on_queue(stage);
    const auto task = [this, stage, work] {
      options_.on_run(stage);
      work();
    };
    queue_->push(task, options_.lazy);
  }

  const HostOptions options_;
  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

class HostDevice final : public Device {
 public:
  explicit HostDevice(HostOptions options) : options_(std::move(options)) {}

  int memory() const override { return -1; }
  std::shared_ptr<Byte> allocate(int64_t bytes) override { return {new Byte[bytes](), std::default_delete<Byte[]>()}; }
  std::shared_ptr<Byte> allocate_pinned(int64_t bytes) override { return allocate(bytes); }
  std::unique_ptr<Stream> make_stream() override { return std::make_unique<HostStream>(options_); }
  std::unique_ptr<Event> make_event() override { return std::make_unique<HostEvent>(); }

  void record_on(uintptr_t stream, Event& event) override {
    if (stream) reinterpret_cast<Stream*>(stream)->record(event);
  }

 private:
  const HostOptions options_;
};

}  // namespace

std::unique_ptr<Device> make_host_device(HostOptions options) {
  return std::make_unique<HostDevice>(std::move(options));
}

}  // namespace p2pavg
