"""Rows for a batch that cannot be cut, such as a graph, with an example for each row of the output.

The model runs once (`recording`). A backward pass then shows each example's receptive field: the
rows of each layer's output that it depends on (`fields`). Examples whose fields do not overlap
share their backward passes (`cotangents`), and the layer-wise rules see each example's own rows
alone, as if the model had run on those. `engine` holds these steps in order.
"""
