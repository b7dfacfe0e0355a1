"""Measuring a model on data, and rounding weights by what was measured. It knows no layer of ours."""
