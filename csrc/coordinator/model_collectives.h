#pragma once

namespace flexreduce {

// From now on, a backward hears of each c10d operator that the model calls in it, before that runs.
void watch_model_collectives();
// From now on, the user's reductions and gathers add to `Wrapper::elements_reduced_by_user`.
void count_user_reductions();

}  // namespace flexreduce
