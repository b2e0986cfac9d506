"""The game of Raghavan & Balaprakash 2021, over any differentiable cost and any pytrees.

Equation and lemma numbers are those of the paper's supplement (arXiv:2109.14035).
"""
