"""Sets, intervals, abstention and p-values that hold in finite samples.

held_back.py keeps the calibration examples' scores, guarantees.py turns them into thresholds, and
rules.py applies those, in a `Prediction` and in a served module alike. The *margin* is the gap
between the network's two largest logits.
"""
