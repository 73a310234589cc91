"""How unlike the training data an input is.

A pass shows `NoveltyFeatures` of each input. Several named `Score`s read those, and `Novelty` adds
them up. All of it is tensor code that torch.compile and export can trace.

Begin with base.py. Calibration fixes two priors for novelty: under the *reference* prior, training
examples keep 30% of the prior's variance, and the *weak* one is 100,000 times wider.
"""
