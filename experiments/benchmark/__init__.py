"""Speed and memory. `python -m experiments.benchmark` prints a table for each row that it lists.

A *row* is one table. A *contender* is one library, with one setting, on that row's *workload*: a
model with its data and subnet. Only subnetlap's public interface is used, so that any version of
it can be measured.
"""
