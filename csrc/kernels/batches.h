// Splits a pack into launches of the CUDA kernel.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/Exception.h>

#include <limits>

#include "kernels/grid.h"

namespace flexreduce::grid {

// Calls `launch(batch)` for each batch. Where `is_copy`, spans already in place are left out.
template <class Launch>
void for_each_batch(c10::ArrayRef<Span> spans, bool is_copy, Launch&& launch) {
  Batch batch{};
  for (const Span& span : spans) {
    if (span.count == 0 || (is_copy && span.source == span.target)) continue;
    const int64_t tiles = (span.count + kTileElements - 1) / kTileElements;
    TORCH_CHECK(batch.tiles + tiles <= std::numeric_limits<int32_t>::max(), "pack is too large");
    batch.spans[batch.size] = span;
    batch.first_tile[batch.size] = batch.tiles;
    batch.tiles += static_cast<int32_t>(tiles);
    if (++batch.size == kBatchSpans) {
      launch(batch);
      batch.size = batch.tiles = 0;
    }
  }
  if (batch.size > 0) launch(batch);
}

}  // namespace flexreduce::grid
