#pragma once

#include <cstdint>

namespace flexreduce {

// From now on, a backward and the sharded models hear of each c10d operator before it runs.
void watch_model_collectives();
// How many elements the user's collectives outside backward have had. They may be gradients.
int64_t elements_reduced_by_user();

}  // namespace flexreduce
