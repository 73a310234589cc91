"""`Laplace.tune`: the prior and the noise of the highest evidence, or the lowest NLL."""
