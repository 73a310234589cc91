"""How unlike the training data an input is.

A pass shows `NoveltyFeatures` of each input. Several named `Score`s read those, and `Novelty` adds
them up. All of it is tensor code that torch.compile and export can trace.
"""
