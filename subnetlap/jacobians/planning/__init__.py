"""Which engine computes which tensor, and for how many examples at once.

The `Planner` measures one example's forward pass (`profile`), offers each tensor to the engines
(`assignment`), and sizes the chunks (`sizes`). An engine takes a tensor only after a trial: a run
on two examples under the guards (`trials`). If a later chunk shows the plan to be wrong
(`failures`), it plans again. All that it learns is kept in `Findings`, from one call to the next.
"""
