// The Device interface on the CUDA runtime. It is a library of its own, which p2pavg._native loads on first use.
//
// Nothing here makes a decision: the schedule is in pipeline.cpp and the arithmetic in kernels/, where both can be
// tested without a GPU. The runtime is linked statically, and shares each device's primary context with torch's.
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "device/device.h"
#include "kernels/block_kernel.h"

namespace p2pavg {
namespace {

struct CudaThreads {
  static constexpr int kCount = 128;

#ifdef __CUDA_ARCH__
  P2P_INLINE int rank() const { return threadIdx.x; }
  P2P_INLINE void sync() const { __syncthreads(); }
#else
  P2P_INLINE int rank() const { return 0; }
  P2P_INLINE void sync() const {}
#endif
};

__global__ void __launch_bounds__(CudaThreads::kCount) run_blocks(Job job, const Block* blocks) {
  __shared__ AnyWorkspace space;
  __shared__ Extent<int64_t> extents[CudaThreads::kCount];
  run_block(ParallelTeam<CudaThreads>({}, extents), &space, job, blocks[blockIdx.x], static_cast<int>(blockIdx.x));
}

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed to ") + doing + ": " + cudaGetErrorString(status));
  }
}

// Makes a device current, and afterwards leaves the thread as it was. Restoring with cudaSetDevice would not do: on a
// thread that had no device, that creates a context on device 0.
class OnDevice {
 public:
  explicit OnDevice(int index) {
    if (driver().get_context) driver().get_context(&previous_);
    check(cudaSetDevice(index), "select the device");
    // Waits and allocations here must not invalidate a CUDA graph that another thread is capturing.
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  }

  ~OnDevice() {
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    if (driver().set_context) driver().set_context(previous_);
  }

 private:
  struct Driver {
    CUresult (*get_context)(CUcontext*) = nullptr;
    CUresult (*set_context)(CUcontext) = nullptr;

    Driver() {
      if (void* library = dlopen("libcuda.so.1", RTLD_NOW)) {
        get_context = reinterpret_cast<decltype(get_context)>(dlsym(library, "cuCtxGetCurrent"));
        set_context = reinterpret_cast<decltype(set_context)>(dlsym(library, "cuCtxSetCurrent"));
      }
    }
  };

  static const Driver& driver() {
    static const Driver instance;
    return instance;
  }

  CUcontext previous_ = nullptr;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

template <class F>
void call(int index, const char* doing, F action) {
  const OnDevice scope(index);
  check(action(), doing);
}

template <class F>
void release(int index, F action) noexcept {
  try {
    call(index, "release a resource", action);
  } catch (const std::runtime_error&) {
    // At exit, and in a forked child, the driver is gone and has taken the resource with it.
  }
}

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(int index) : index_(index) {
    // Blocking, so that a wait leaves its core to the network threads.
    const unsigned flags = cudaEventDisableTiming | cudaEventBlockingSync;
    call(index_, "create an event", [&] { return cudaEventCreateWithFlags(&event_, flags); });
  }

  ~CudaEvent() override {
    release(index_, [&] { return cudaEventDestroy(event_); });
  }

  void synchronize() override {
    call(index_, "finish a batch", [&] { return cudaEventSynchronize(event_); });
  }

  static cudaEvent_t handle(Event& event) { return static_cast<CudaEvent&>(event).event_; }

 private:
  const int index_;
  cudaEvent_t event_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  explicit CudaStream(int index) : index_(index) {
    // Non-blocking and of high priority, so that a round neither waits for training kernels nor holds them up.
    call(index_, "create a stream", [&] { return cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, -1); });
  }

  ~CudaStream() override {
    release(index_, [&] { return cudaStreamDestroy(stream_); });
  }

  void upload(Byte* to, const Byte* from, int64_t bytes) override {
    call(index_, "upload", [&] { return cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_); });
  }

  void download(Byte* to, const Byte* from, int64_t bytes) override {
    call(index_, "download", [&] { return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_); });
  }

  void launch(const Job& job, const Block* blocks, int count) override {
    void* arguments[] = {const_cast<Job*>(&job), &blocks};
    call(index_, "launch the kernel",
         [&] { return cudaLaunchKernel(run_blocks, dim3(count), dim3(CudaThreads::kCount), arguments, 0, stream_); });
  }

  void record(Event& event) override {
    call(index_, "record an event", [&] { return cudaEventRecord(CudaEvent::handle(event), stream_); });
  }

  void wait(Event& event) override {
    call(index_, "wait for an event", [&] { return cudaStreamWaitEvent(stream_, CudaEvent::handle(event), 0); });
  }

  void synchronize() override {
    call(index_, "finish a stream", [&] { return cudaStreamSynchronize(stream_); });
  }

 private:
  const int index_;
  cudaStream_t stream_ = nullptr;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : index_(index) {}

  int memory() const override { return index_; }

  std::shared_ptr<Byte> allocate(int64_t bytes) override {
    void* memory = nullptr;
    call(index_, "allocate device memory", [&] { return cudaMalloc(&memory, bytes); });
    return own(memory, cudaFree);
  }

  std::shared_ptr<Byte> allocate_pinned(int64_t bytes) override {
    void* memory = nullptr;
    call(index_, "allocate pinned memory", [&] { return cudaHostAlloc(&memory, bytes, cudaHostAllocDefault); });
    return own(memory, cudaFreeHost);
  }

  std::unique_ptr<Stream> make_stream() override { return std::make_unique<CudaStream>(index_); }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CudaEvent>(index_); }

  void record_on(uintptr_t stream, Event& event) override {
    call(index_, "record an event on the caller's stream",
         [&] { return cudaEventRecord(CudaEvent::handle(event), reinterpret_cast<cudaStream_t>(stream)); });
  }

 private:
  std::shared_ptr<Byte> own(void* memory, cudaError_t (*give_back)(void*)) const {
    const int index = index_;
    return {static_cast<Byte*>(memory), [=](Byte* start) { release(index, [&] { return give_back(start); }); }};
  }

  const int index_;
};

}  // namespace
}  // namespace p2pavg

extern "C" __attribute__((visibility("default"))) p2pavg::Device* p2pavg_open_device(int index) {
  return new p2pavg::CudaDevice(index);
}
