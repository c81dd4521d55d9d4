"""Ways to get FlexDDP into code that builds DistributedDataParallel itself."""
