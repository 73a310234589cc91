"""Sums of rows: the curvature as a triangle, a diagonal, or the rows themselves."""
