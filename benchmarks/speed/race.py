"""One network against the RMSE that GPyTorch's deep kernel learning has at a time, on split 0."""

from ..uci import load_split, rmse, score


def dkl_rmse(folder, name, seconds):
    from ..peers.gpytorch_models import dkl

    return score(lambda X, y: dkl(X, y, seconds), *load_split(folder, name, 0))["rmse"]


def train(folder, name, steps):
    import jax
    import optax

    import deepkernel as dk
    from deepkernel import algebras, kernels, losses

    from ..timing import float64_error, stopwatch

    (X, y), (X_test, y_test) = load_split(folder, name, 0)
    with stopwatch() as row:
        key, width = jax.random.key(0), max(16, X.shape[1])
        layers = [dk.LayerSpec(kernels.Matern32(), algebras.Diagonal(w)) for w in (width, width, 1)]
        schedule = optax.warmup_cosine_decay_schedule(0, 3e-2, steps // 20, steps)
        model = dk.fit(
            dk.DeepRKHM.from_data(X, layers, key=key),
            X,
            y,
            objective=dk.Objective(losses.log_mse),
            optimizer=optax.flatten(
                optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))
            ),
            steps=steps,
            batch_size=256,
            progress=False,
            key=key,
        ).model
    predictions = model.predict(X_test)
    row["error"] = float64_error(predictions, dk.DeepRKHM.predict, model, X_test)
    return row | {"rmse": rmse(predictions, y_test)}
