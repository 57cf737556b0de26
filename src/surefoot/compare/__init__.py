"""A grid of runs, carried out in parallel and summed up."""
