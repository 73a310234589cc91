"""How a user's model is called and its output read, and how it is kept as it was.

Begin with calling.py for the first, and sandbox.py for the second.
"""
