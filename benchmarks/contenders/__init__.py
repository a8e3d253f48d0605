"""The product and its peers, as workers. Each takes the folder of a `Job` as its argument."""
