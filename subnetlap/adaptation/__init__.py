"""What a few hundred unlabelled inputs say about a classifier's new data. Begin with estimate.py.

They come as `Readings`, and are compared with the `Baseline` that calibration kept. correction.py
turns the `Estimate` into another link. calibration/adapting.py runs the model, and takes the steps.

A *guess* is the plain network's likeliest class. *Offsets* are added to log-probabilities. *Traits*
are the features that novelty reads, on which nothing was tuned. A sigmoid's two classes are in the
order of its link, yes before no, until they are reported.
"""
