"""The estimators as scikit-learn sees them."""

import dataclasses
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_is_fitted, validate_data

from ..checks import host_samples
from ..models import DeepRKHM, Scaler
from . import calibration
from .arguments import Arguments, class_indices, class_labels, numeric_targets
from .blend import Blend
from .crew import crew
from .encoding import Encoding, as_table
from .fitting import Fitted, fit_members
from .predictors import BlendClassifier, BlendRegressor, Spread, variance_terms
from .recipe import Data, Recipe
from .relevance import sensitivities
from .rows import TrainingRows
from .scaling import choose_scaler, training_inputs

_PF_ROWS = 200


class _Trained(NamedTuple):
    fitted: Fitted
    held: TrainingRows
    shared: dict[str, Any]  # the fields that both kinds of model have
    attributes: dict[str, Any]  # for the estimator, once nothing can fail any more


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
        learning_rate: float = 0.05,
        norm_weight: float = 1.0,
        pf_weight: float = 0.0,
        progress: bool | None = None,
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
        self.progress = progress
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
        """The same from each kernel to the next, with shape `(members, depth)`."""
        return np.array([network.pf_norms(self._pf_rows) for network in self.networks_])

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share in how far the networks' outputs move when it is shuffled."""
        networks, encoding = list(self.networks_), vars(self)["model_"].encoding
        amounts = encoding.by_given_column(sensitivities(networks, self._pf_rows, self._sources))
        return amounts / amounts.sum() if amounts.any() else np.full(len(amounts), 1 / len(amounts))

    _pf_rows: np.ndarray
    _sources: np.ndarray

    def _trained(
        self, given: Arguments, encoding: Encoding, rows: TrainingRows, log_shares: Any = None
    ) -> _Trained:
        names = (field.name for field in dataclasses.fields(Recipe))
        settings = {name: getattr(self, name, None) for name in names}
        for field in dataclasses.fields(Recipe):
            kind, least = (Integral, 1) if field.type is int else (Real, 0)
            if settings[field.name] is not None:
                check_scalar(settings[field.name], field.name, kind, min_val=least)
        rng = np.random.default_rng(seed := check_random_state(self.random_state).randint(2**31))
        rows, sized = (
            rows.taken(rng.permutation(len(rows.X))),
            Recipe.for_size(*rows.X.shape, **settings),
        )
        with crew(sized.members * sized.steps, self.progress) as workers:
            folds = rows.folds(sized.members, rng)
            encoding, X, sources = encoding.fitted(rows.X, rows.y, rows.weights, folds)
            y, recipe = host_samples(rows.y, "y"), Recipe.for_size(*X.shape, **settings)
            inputs = choose_scaler(X, y - y.mean(axis=0))
            data = Data(training_inputs(inputs, X, y.dtype), y, rows.weights, log_shares)
            fitted = fit_members(data, sources, folds, recipe, seed, workers)
        shared = {"inputs": inputs, "columns": given.names, "encoding": encoding}
        attributes = {"recipe_": recipe, "_pf_rows": data.X[:_PF_ROWS].copy(), "_sources": sources}
        return _Trained(fitted, rows.taken(fitted.held_rows), shared, attributes)

    def _keep(self, X: Any, **attributes: Any) -> Self:
        validate_data(self, X, skip_check_array=True)
        vars(self).update(attributes)
        return self

    def _table(self, X: Any) -> Any:
        check_is_fitted(self)
        table = as_table(X)
        validate_data(self, X if hasattr(X, "shape") else table, skip_check_array=True, reset=False)
        return table

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


class DeepRKHMRegressor(RegressorMixin, _Estimator):
    """Deep RKHM regression on a table, with one target or several.

    Args:
        depth: Matérn-3/2 layers in each network, after its column layer.
        width: Outputs of each inner layer.
        num_centers: Centers of each of those layers.
        members: How many networks to average. Each holds out other rows.
        steps: The most Adam steps for each network.
        batch_size: Rows a step.
        learning_rate: The schedule's peak.
        norm_weight: The penalty on the layers' norms. At 1 it is a standard Gaussian prior.
        pf_weight: The weight of `regularizers.PerronFrobenius`.
        progress: Whether to show a bar; by default, only on a terminal or in a notebook.
        random_state: As everywhere in scikit-learn.

    A size left at None is chosen from the data's, and `recipe_` shows it.
    """

    model_: BlendRegressor

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """A whole weight counts as that many copies. Rows of one group are held out together."""
        given = Arguments.checked(X, numeric_targets(y, self), sample_weight, groups)
        encoding, rows = given.rows(given.y.reshape(len(given.y), -1), has_strays=True)
        targets = Scaler.from_data(rows.y.reshape(-1, *given.y.shape[1:]))
        floor = np.where(np.delete(given.y, rows.ignored, 0).min(axis=0) >= 0, 0, -np.inf).ravel()
        y, single_y = (targets.apply(y).reshape(len(y), -1) for y in (rows.y, rows.single_y))
        fitted, held, shared, attributes = self._trained(
            given, encoding, rows._replace(y=y, single_y=single_y)
        )
        terms, start = fitted.estimates.means, ~fitted.is_correction / np.sum(~fitted.is_correction)
        pairs = zip(terms.swapaxes(0, 1), held.y.T, strict=True)
        weights = np.stack([calibration.mean_weights(*x, start, held.weights) for x in pairs])
        errors = held.single_y - (mean := (terms * weights).sum(axis=-1))
        terms = variance_terms(mean, fitted.estimates, least := y.min(axis=0))
        pairs = zip(terms.swapaxes(0, 1), errors.T, strict=True)
        variances = np.stack([calibration.variance_weights(*x, held.weights) for x in pairs])
        scores = errors / np.sqrt((terms * variances).sum(axis=-1))
        # A column's median is off by half as much, in the square, as another row's cell is.
        probed = attributes["_pf_rows"], attributes["_sources"]
        gaps = shared["encoding"].where_complete(
            sensitivities([fitted.members[0].network], *probed) / 2
        )
        model = BlendRegressor(
            Blend(fitted.members, weights, fitted.exact),
            targets=targets,
            variance_weights=variances,
            reach=np.array(max(np.quantile(fitted.estimates.distances[:, 0], 0.99), 1e-3)),
            spread=Spread(*calibration.error_quantiles(scores, held.weights), floor, least, gaps),
            **shared,
        )
        squares = np.average(errors**2, axis=0, weights=held.weights)
        offsets = single_y - np.average(single_y, axis=0, weights=rows.weights)
        variance = np.average(offsets**2, axis=0, weights=rows.weights)
        attributes["held_out_scores_"] = {
            "rmse": float(np.sqrt(np.mean(squares * targets.scale.ravel() ** 2))),
            "r2": float(np.mean(1 - squares / np.where(variance > 1e-20, variance, np.inf))),
        }
        return self._keep(X, model_=model, ignored_rows_=given.kept[rows.ignored], **attributes)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The targets, and with `return_std` also the standard deviation of their errors."""
        table = self._table(X)
        return self.model_.predict(table, return_std)

    def predict_quantiles(self, X: Any, quantiles: Any) -> np.ndarray:
        """The targets' quantiles, for a list of levels along a last axis."""
        table = self._table(X)
        return self.model_.predict_quantiles(table, quantiles)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper bounds. A target is as likely to fall below as above them."""
        table = self._table(X)
        return self.model_.predict_interval(table, coverage)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class DeepRKHMClassifier(ClassifierMixin, _Estimator):
    """Deep RKHM classification on a table. It takes the arguments of `DeepRKHMRegressor`.

    Args:
        class_weight: A dict with a factor on each label's rows, or `"balanced"`.
    """

    model_: BlendClassifier
    classes_: np.ndarray

    def __init__(
        self,
        *,
        depth: int = 3,
        width: int | None = None,
        num_centers: int | None = None,
        members: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float = 0.05,
        norm_weight: float = 1.0,
        pf_weight: float = 0.0,
        class_weight: Any = None,
        progress: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        # scikit-learn reads the arguments from the signature, so each has to stand in it.
        vars(self).update({name: x for name, x in locals().items() if name != "self"})

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """A whole weight counts as that many copies. Rows of one group are held out together."""
        given = Arguments.checked(X, class_labels(y, self), sample_weight, groups)
        classes, indices = class_indices(given.y)
        factors = compute_class_weight(
            vars(self)["class_weight"], classes=classes, y=given.y, sample_weight=given.weights
        )
        if not np.all(np.isfinite(factors) & (factors > 0)):
            raise ValueError(f"class_weight must be positive; got {vars(self)['class_weight']}.")
        encoding, rows = given.rows(np.eye(len(classes))[indices], has_strays=False)
        log_shares = np.log(np.average(rows.y, axis=0, weights=rows.weights))
        fitted, held, shared, attributes = self._trained(given, encoding, rows, log_shares)
        terms = fitted.estimates.means
        weights, biases = calibration.logit_weights(
            terms, held.y, calibration.logit_start(fitted.is_correction), log_shares, held.weights
        )
        # Weighting a class multiplies its odds, so no training has to know of it.
        model = BlendClassifier(
            Blend(fitted.members, np.tile(weights, (len(classes), 1)), fitted.exact),
            labels=tuple(np.array(classes.tolist()).tolist()),
            biases=biases + np.log(factors),
            **shared,
        )
        logs = special.log_softmax(terms @ weights + model.biases, axis=1)
        hits = held.y[np.arange(len(logs)), logs.argmax(axis=1)]
        attributes["held_out_scores_"] = {
            "log_loss": float(np.average(-(held.y * logs).sum(axis=1), weights=held.weights)),
            "accuracy": float(np.average(hits, weights=held.weights)),
        }
        return self._keep(X, model_=model, classes_=classes, **attributes)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`."""
        table = self._table(X)
        return self.model_.predict_proba(table)

    def predict(self, X: Any) -> np.ndarray:
        table = self._table(X)
        return self.model_.predict(table).astype(self.classes_.dtype, copy=False)
