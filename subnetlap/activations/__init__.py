"""What a model's layers see of an input, from one forward pass and whatever the subnet.

choosing.py picks a few layers that can safely be *watched*. A `Watcher` reduces each one's input to
a short *summary*, and the last one's to an *embedding*. A fit keeps `ActivationStatistics` of those
for its data, and their `Reference` gives a new input's *distances*, which novelty reads.
"""
