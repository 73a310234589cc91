"""The part of a likelihood that turns a Gaussian over the outputs into a prediction.

Begin with base.py. classes.py and real.py have the links for classes and for real targets.
"""
