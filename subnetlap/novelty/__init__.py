"""How unlike the training data an input is.

A pass shows `NoveltyFeatures` of each input. Several named `Score`s read those, and `Novelty` adds
them up. All of it is tensor code that torch.compile and export can trace.

Begin with base.py. The usual scores are in activations.py, and take one forward pass. Those in
layers.py serve a fit that kept no activations. For those that read variances, calibration fixes two
priors: under the *reference* prior, training examples keep 30% of the prior's variance, and the
*weak* one is 100,000 times wider.
"""
