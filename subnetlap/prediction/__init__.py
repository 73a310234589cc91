"""From the posterior to predictions.

Begin with steps.py. It runs the `Predictor` (predictor.py) that choice.py picks: exact.py,
closed_form/ or drawn/. sampled.py serves the links that sample the weights.

A prediction's *fields* are its tensors, by name. A *basis* (bases.py) is the set of directions
along which the exact predictor takes the covariance. Outputs are *flat* if they have at most one
axis after the batch, and an example then has one novelty.
"""
