"""Speed and memory against native DDP. `run` is the entry point."""
