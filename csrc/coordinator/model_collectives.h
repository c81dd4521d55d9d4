#pragma once

namespace flexreduce {

// From now on, a backward hears of each c10d operator that the model calls in it, before that runs.
void watch_model_collectives();

}  // namespace flexreduce
