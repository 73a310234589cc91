"""Predictions over a real vocabulary, estimated from a few draws of the weights.

Exact variances take a backward pass for each class at each position. One forward-mode pass along a
draw serves all positions and classes at once.
"""
