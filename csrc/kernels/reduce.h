// Reduce: the CPU kernel of the shared-memory transport.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <cstdint>

namespace flexreduce {

struct Term {
  const void* values;
  double weight;
};

// Writes the sum of weight * values, taken in the order given, to every target. Half types are
// weighted and summed in fp32 and rounded once. A target may be the same address as a term.
void weighted_sum(c10::ScalarType dtype, int64_t count, c10::ArrayRef<Term> terms,
                  c10::ArrayRef<void*> targets);

}  // namespace flexreduce
