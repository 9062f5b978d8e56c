// A device made of threads, one for each stream, so that the pipeline can be tested without a GPU.
#pragma once

#include <functional>

#include "device/device.h"
#include "kernels/variants.h"

namespace p2pavg {

enum class Stage { kUpload, kKernel, kDownload };

struct HostOptions {
  Kernel kernel = run_portable;
  // Streams run only the work that something waits for. That is the latest schedule that CUDA's rules allow, so a
  // missing wait gives a wrong result every time.
  bool lazy = false;
  std::function<void(Stage)> on_queue = [](Stage) {};  // on the calling thread; may throw
  std::function<void(Stage)> on_run = [](Stage) {};    // on the stream's thread
};

// Its raw stream handles are pointers to its streams.
std::unique_ptr<Device> make_host_device(HostOptions options);

}  // namespace p2pavg
