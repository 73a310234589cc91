"""Four ways to compute the same rows: `layerwise`, `forward`, `functional` and `loop`.

The other files serve the layer-wise engine. Its words:

use             one call of a torch function, such as `F.linear`, on a selected tensor
tap, slot       an identity that hands us a tensor's cotangent; the leaf that receives our result
rule, reducer   a rule looks at a use in the forward pass, and returns a reducer: the function that
                turns the cotangent of the use's output into each example's gradient
derived weight  a function of selected weights and constants alone, such as `1 + weight`

`recorder` sees every torch function of the pass, and `provenance` tells it which tensors come from
the weights and which from the examples. Where the two meet, it applies one of `rules/`, or writes
out a broadcast (`broadcasts`). `derived` takes gradients from a derived weight back to the selected
ones, and `uses` sums them into blocks. `padding` finds the positions that count.
"""
