"""Users' data, read as batches that can be cut and joined.

Begin with batches.py. streams.py reads the data, in the form that forms.py finds it to have.
"""
