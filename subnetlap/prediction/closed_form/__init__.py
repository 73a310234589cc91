"""Predicting from a forward pass alone, in tensor code that torch.compile and export can trace.

Nothing here may read a tensor's value, or take `len` of one, during a call.
"""
