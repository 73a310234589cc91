"""Rows R = VᵀJ for directions V in output space, and the plan of which engine computes them."""
