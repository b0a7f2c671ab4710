"""Peers that predict no deviation. Each holds out a tenth of the rows to stop on."""

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPRegressor


def xrfm(X, y):
    import torch
    from xrfm import xRFM

    def tensor(values):
        return torch.as_tensor(values, dtype=torch.float32)

    torch.manual_seed(0)
    X, X_held, y, y_held = map(tensor, train_test_split(X, y, test_size=0.1, random_state=0))
    model = xRFM(verbose=False)
    model.fit(X, y[:, None], X_held, y_held[:, None])
    return lambda X: (np.ravel(model.predict(tensor(X))), None)


def lightgbm(X, y):
    import lightgbm

    X, X_held, y, y_held = train_test_split(X, y, test_size=0.1, random_state=0)
    model = lightgbm.train(
        {"learning_rate": 0.05, "num_leaves": 63, "min_data_in_leaf": 5, "verbose": -1},
        lightgbm.Dataset(X, y),
        num_boost_round=5000,
        valid_sets=[lightgbm.Dataset(X_held, y_held)],
        callbacks=[lightgbm.early_stopping(100, verbose=False)],
    )
    return lambda X: (model.predict(X), None)


def mlp(X, y):
    model = MLPRegressor(
        hidden_layer_sizes=(256, 256), early_stopping=True, max_iter=1000, random_state=0
    ).fit(X, y)
    return lambda X: (model.predict(X), None)
