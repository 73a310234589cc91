"""From data to a `FitState`.

Start with `steps.run_fit` and `updating.update`. Both pass over their data with `adding.add_data`.
"""
