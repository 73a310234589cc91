"""Rows R = VᵀJ for directions V in output space, and the plan of which engine computes them.

Start at `differentiator.py`. Opening a `Differentiator` gives a `Session`, whose `chunks` yields
`Rows` for the `Directions` that its caller chooses, and whose `jvp` gives J·v.

planning/  gives each selected tensor an engine, and sizes the chunks
engines/   four ways to compute the same rows
guards/    check that an engine's rows are the model's own
whole/     rows for a batch that cannot be cut, such as a graph
guarded    runs each chunk through its engines under the guards, and plans again if one objects
rows       holds the result, in the forms of `outer`; `products` multiplies it

A cotangent is what a backward pass carries: the gradient of v·f in some tensor of the forward pass.
A tensor's "position" is its place in `model.parameters()`.
"""
