// Shares independent tasks among threads that last as long as the call does, so a fork or an exit finds none.
#pragma once

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "engine.h"

namespace p2pavg {

// Calls work(i) for each i below `tasks`. Whichever thread is free takes the next, so one that has lost its core holds
// up only the task that it has begun. With one thread they run in order.
template <class F>
void share_out(size_t tasks, size_t threads, F work) {
  std::atomic<size_t> next{0};
  const auto take_tasks = [&] {
    const StandardFloats standard;
    for (size_t task; (task = next++) < tasks;) work(task);
  };
  std::vector<std::thread> helpers;
  helpers.reserve(std::min(threads, tasks));
  try {
    while (helpers.size() + 1 < std::min(threads, tasks)) helpers.emplace_back(take_tasks);
  } catch (const std::system_error&) {
    // The process may have no more threads, and those that it has do the same work.
  }
  take_tasks();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace p2pavg
