"""What the fit's examples did to the model, read off the covariance.

influence.py scores examples against each other, leave_one_out.py predicts each without itself, and
products.py multiplies a user's own vectors. own_noise.py notices examples that lack their noise.
"""
