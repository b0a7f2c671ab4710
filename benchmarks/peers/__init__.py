"""Other libraries' models. Each `fit(X, y)` returns a function from inputs to `(mean, std)`.

The standard deviation is that of `y`, or None for a model that has none.
"""
