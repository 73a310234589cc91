"""From data to a `FitState`: the defaults, the pass over the data, and later updates."""
