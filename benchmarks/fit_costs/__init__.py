"""Fit the table of costs: `python -m benchmarks.fit_costs measure FILE` on a GPU, and then `fit FILE`.

`measure` appends a line of JSON for each problem, with the time of every candidate and schedule that might
win. `fit` needs no GPU. Its measure of a table is the regret: the time of what it chooses, over the best.
"""
