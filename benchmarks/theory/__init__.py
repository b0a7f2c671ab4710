"""The generalization bound, against Monte Carlo and against measured gaps."""
