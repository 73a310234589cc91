"""A Gaussian over the selected weights that knows no model."""
