"""What a fit finds and what it was asked for: the curvature's kind, the prior, the state.

Begin with state.py. linearisation.py turns examples into rows.
"""
