"""Checks that an engine's rows are the model's own.

coverage      gradients reach a selected tensor only through uses that a rule took
attribution   row b of each layer's cotangent belongs to example b
agreement     an engine reproduces plain autograd on two examples
independence  an example's output is the same alone as in a batch, and the same twice

A fault is the reason why an engine would be wrong for a tensor, which then goes to a slower one.
"""
