"""Predicting from a forward pass alone, in tensor code that torch.compile and export can trace.

A `Reading` watches the pass. Its `Tail` follows the last layer's results to the outputs, a
`LastLayerReader` gives their variance, and a `Summary` makes a prediction's fields of that.
`ClosedFormPredictor` and the exportable module both run just this.

None of those four may read a tensor's value, or take `len` of one, during a call.
"""
