"""The part of a likelihood that turns a Gaussian over the outputs into a prediction."""
