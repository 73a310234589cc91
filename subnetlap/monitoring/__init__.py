"""`Laplace.monitor`: a sequential test of whether requests are still like the calibration data.

monitor.py reads answers, detector.py tests their novelties, and history.py keeps what is plotted.
"""

from .monitor import Monitor

__all__ = ["Monitor"]
