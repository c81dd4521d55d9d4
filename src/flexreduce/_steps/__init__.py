"""`accumulate`: one optimizer step from any number of micro-batches on each rank."""
