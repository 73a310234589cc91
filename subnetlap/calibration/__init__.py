"""`Laplace.calibrate`: one pass measures the examples, and the search needs no other."""

from .steps import calibrate, check_tolerance

__all__ = ["calibrate", "check_tolerance"]
