"""The estimators as scikit-learn sees them."""

import dataclasses
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ..checks import require_no_dates, require_numbers, require_unmasked
from ..models import DeepRKHM, Scaler
from . import calibration
from .blend import Blend
from .fitting import Fitted, fit_members
from .predictors import BlendClassifier, BlendRegressor
from .recipe import Recipe
from .rows import TrainingRows

_PF_ROWS = 200


class _Estimator(BaseEstimator):
    def __init__(
        self,
        *,
        depth: int = 3,
        width: int | None = None,
        num_centers: int | None = None,
        members: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float = 0.03,
        norm_weight: float = 1.0,
        pf_weight: float = 0.0,
        random_state: Any = 0,
    ) -> None:
        self.depth = depth
        self.width = width
        self.num_centers = num_centers
        self.members = members
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.norm_weight = norm_weight
        self.pf_weight = pf_weight
        self.random_state = random_state

    @property
    def networks_(self) -> tuple[DeepRKHM, ...]:
        """The deep RKHMs inside `model_`. They take `model_.scaled(X)`."""
        check_is_fitted(self)
        return tuple(member.network for member in vars(self)["model_"].model.members)

    @property
    def pf_norm_(self) -> np.ndarray:
        """Each network's Perron–Frobenius norm, on 200 training rows with ridge 10⁻³."""
        return np.array([network.pf_norm(self._pf_rows) for network in self.networks_])

    @property
    def pf_norms_(self) -> np.ndarray:
        """The same from each kernel to the next, with shape `(members, depth − 1)`."""
        return np.array([network.pf_norms(self._pf_rows) for network in self.networks_])

    def _fit_members(self, X: np.ndarray, y: np.ndarray) -> Fitted:
        arguments = self.get_params()
        rng = check_random_state(arguments.pop("random_state"))
        recipe = Recipe.for_size(*X.shape, **arguments)
        for field in dataclasses.fields(Recipe):
            kind, least = (Integral, 1) if field.type is int else (Real, 0)
            check_scalar(getattr(recipe, field.name), field.name, kind, min_val=least)
        fitted = fit_members(X, y, recipe, rng.randint(2**31 - 1))
        self.recipe_ = recipe
        self._pf_rows = fitted.inputs.apply(X[rng.permutation(len(X))[:_PF_ROWS]])
        return fitted

    @property
    def _columns(self) -> tuple[str, ...] | None:
        return tuple(getattr(self, "feature_names_in_", ())) or None

    def _validated(self, *data: Any, **options: Any) -> Any:
        for values, name in zip(data, "Xy", strict=False):
            require_unmasked(values, name)
        require_no_dates(data[0], "X")
        # A prediction converts its rows block by block, and copies no more.
        dtype: Any = "numeric" if len(data) == 1 else np.float64
        checked = validate_data(self, *data, dtype=dtype, ensure_all_finite=False, **options)
        require_numbers(checked if len(data) == 1 else checked[0], "X")  # it names the row
        return checked

    def _inputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._validated(X, reset=False)

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)


class DeepRKHMRegressor(RegressorMixin, _Estimator):
    """Deep RKHM regression on a table, with one target or several.

    Args:
        depth: Matérn-3/2 layers in each network.
        width: Outputs of each inner layer.
        num_centers: Centers of each network.
        members: How many networks to average. Each holds out other rows.
        steps: Adam steps for each network.
        batch_size: Rows a step.
        learning_rate: The schedule's peak.
        norm_weight: The penalty on the layers' norms. At 1 it is a standard Gaussian prior.
        pf_weight: The weight of `regularizers.PerronFrobenius`.
        random_state: As everywhere in scikit-learn.

    An argument left at None is chosen from the size of the data, and `recipe_` shows it.
    """

    def fit(self, X: Any, y: Any) -> Self:
        require_no_dates(y, "y")
        X, y = self._validated(X, y, multi_output=True, y_numeric=True, ensure_min_samples=2)
        y = np.asarray(y, float)
        rows = TrainingRows.of(X, y.reshape(len(y), -1), has_strays=True)
        targets = Scaler.from_data(rows.y.reshape(-1, *y.shape[1:]))
        y, single_y = (targets.apply(y).reshape(len(y), -1) for y in (rows.y, rows.single_y))
        fitted = self._fit_members(rows.X, y)
        held, means, variances = fitted.estimates, [], []
        for k, column in enumerate(y[fitted.held_rows].T):
            means.append(calibration.mean_weights(held.means[:, k], column, fitted.even_weights))
            errors = single_y[fitted.held_rows, k] - held.means[:, k] @ means[-1]
            variances.append(calibration.variance_weights(held.variances[:, k], errors))
        self.ignored_rows_ = rows.ignored
        self.model_ = BlendRegressor(
            Blend(fitted.members, np.stack(means)),
            fitted.inputs,
            targets,
            columns=self._columns,
            variance_weights=np.stack(variances),
            reach=np.array(max(np.quantile(held.distances[:, 0], 0.99), 1e-3)),
        )
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The targets, and with `return_std` also the standard deviation of their errors."""
        X = self._inputs(X)
        return self.model_.predict(X, return_std)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class DeepRKHMClassifier(ClassifierMixin, _Estimator):
    """Deep RKHM classification on a table. It takes the arguments of `DeepRKHMRegressor`."""

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._validated(X, y, ensure_min_samples=2)
        if y.dtype == object and None in y:
            row = y.tolist().index(None)
            raise ValueError(f"y has no label in row {row}. Drop the row, or fill it in.")
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has one class, {y[0]}. A classifier needs rows of two or more.")
        labels = np.array(classes.tolist())
        if labels.dtype.kind not in "biufU":
            raise ValueError(
                f"Labels must be text or numbers, not {classes.dtype}. Use astype(str)."
            )
        X, shares, *_ = TrainingRows.of(X, np.eye(len(classes))[indices], has_strays=False)
        centered = shares - shares.mean(axis=0)
        fitted = self._fit_members(X, centered / (centered.std() or 1))
        weights, biases = calibration.logit_weights(
            fitted.estimates.means, shares[fitted.held_rows], fitted.even_weights
        )
        self.classes_ = classes
        self.model_ = BlendClassifier(
            Blend(fitted.members, np.tile(weights, (len(classes), 1))),
            fitted.inputs,
            labels=tuple(labels.tolist()),
            columns=self._columns,
            biases=biases,
        )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`."""
        X = self._inputs(X)
        return self.model_.predict_proba(X)

    def predict(self, X: Any) -> np.ndarray:
        X = self._inputs(X)
        return self.model_.predict(X).astype(self.classes_.dtype, copy=False)
