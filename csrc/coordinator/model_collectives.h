#pragma once

namespace flexreduce {

// From now on, a backward and the sharded models hear of each c10d operator before it runs.
void watch_model_collectives();

}  // namespace flexreduce
