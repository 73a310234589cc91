"""The forms that a posterior's precision can take. None of them knows a model.

The precision is Ω = scale · G + diag(prior), for the curvature G = Σ RᵀR of the data's rows R.
These words have one meaning each, here and in `tuning`:

- scale: the factor on G that the temperature and the noise give.
- level: the largest prior precision. W = level / prior are the weights' relative variances.
- ridge: level / scale, so that Ω = scale · (G + ridge / W).
- noise group: outputs that have one noise, which are one output of a regression or one head.
- share: one noise group's term of G.
- gain: the factor on a share by which another noise would change it.

`base` has the interfaces, and `registry` the structures by name. `summed` is the quickest start for
a new one. `noise_groups`, `responses` and `last_layer` are optional for a structure.
"""
