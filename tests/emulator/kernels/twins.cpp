// The twins of hand-written kernels: flexreduce's pack, and that of torch.cuda._sleep.
#include <c10/util/Type.h>

#include <thread>

#include "cuda/launches.h"
#include "device/capture.h"
#include "device/costs.h"
#include "device/reports.h"
#include "kernels/grid.h"

namespace emulator {
namespace {

namespace grid = flexreduce::grid;

constexpr double kCyclesPerSecond = 1.7e9;

// Runs the kernel's own code for every thread of the grid.
template <class From, class To>
void pack(const Launch& launch) {
  grid::Batch batch = *static_cast<grid::Batch*>(launch.arguments[0]);
  const auto scale = *static_cast<flexreduce::Math<From, To>*>(launch.arguments[1]);
  std::vector<Access> accesses;
  size_t bytes = 0;
  for (int i = 0; i < batch.size; ++i) {
    flexreduce::Span& span = batch.spans[i];
    if (!on_device(span.target) || (span.source && !on_device(span.source)))
      fault("pack_kernel was given host memory");
    if (span.source) accesses.push_back({span.source, span.count * sizeof(From), false});
    accesses.push_back({span.target, span.count * sizeof(To), true});
    span.source = readable(span.source);
    span.target = readable(span.target);
  }
  for (const Access& access : accesses) bytes += access.bytes;
  submit_kernel(launch.stream, "pack_kernel", accesses,
                [=, blocks = launch.grid.x, threads = launch.block.x] {
                  spend(kernel_seconds(bytes));
                  if (skips(bytes)) return;
                  for (unsigned block = 0; block < blocks; ++block) {
                    for (unsigned thread = 0; thread < threads; ++thread)
                      grid::run_thread<From, To>(batch, scale, block, thread);
                  }
                });
}

template <class... Types>
void add_packs() {
  const auto add_from = []<class From>(From) {
    const std::string start = std::string("pack_kernel<") + c10::demangle_type<From>() + ", ";
    (add_twin(start + c10::demangle_type<Types>() + ">", pack<From, Types>), ...);
  };
  (add_from(Types{}), ...);
}

void spin(const Launch& launch) {
  const std::chrono::duration<double> time(*static_cast<int64_t*>(launch.arguments[0]) /
                                           kCyclesPerSecond);
  submit_kernel(launch.stream, "torch.cuda._sleep", {}, [=] {
    modelled_time() += time.count();
    if (!is_timing()) std::this_thread::sleep_for(time);
  });
}

[[maybe_unused]] const bool is_installed = [] {
  add_packs<double, float, c10::Half, c10::BFloat16>();
  add_twin("spin_kernel", spin);
  return true;
}();

}  // namespace
}  // namespace emulator
