"""Each structure's covariance over a last layer, as plain tensor code.

A last layer's Jacobian is its own input, so its outputs' covariance needs no backward pass. The
layer has C *units*, and its *features* are its inputs followed by a 1 for the bias.
"""
