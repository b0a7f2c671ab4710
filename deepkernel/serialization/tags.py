"""The classes that a file can name. A tag belongs to the format, and outlives a class's name."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import paramax

from .. import algebras, blend, gp, kernels, layers, models, parameters, regularizers
from ..gp.covariance import Covariance
from ..gp.posterior import CenterBasis
from ..kernels.base import _Function
from ..linalg.systems import CholeskySystem, KroneckerSystem
from ..models.building import PushedCenters
from ..objective import Objective


class Tag(NamedTuple):
    name: str
    cls: type
    added: Mapping[str, Any] = {}  # fields that earlier files lack, and their values there


def indexed(tags: Iterable[Tag]) -> tuple[dict[str, Tag], dict[type, Tag]]:
    by_name, by_class = {}, {}
    for tag in tags:
        if tag.name in by_name or tag.cls in by_class:
            raise ValueError(f"The tag {tag.name!r}, or its class, stands twice in the table.")
        by_name[tag.name] = by_class[tag.cls] = tag
    return by_name, by_class


BY_NAME, BY_CLASS = indexed(
    [
        Tag("Frozen", paramax.NonTrainable),
        Tag("InUnits", parameters.InUnits),
        Tag("Positive", parameters.Positive),
        Tag("PositiveDefinite", parameters.PositiveDefinite),
        Tag("Unset", parameters.Unset),
        # Algebras
        Tag("BlockDiagonal", algebras.BlockDiagonal),
        Tag("Circulant", algebras.Circulant),
        Tag("Diagonal", algebras.Diagonal),
        Tag("Full", algebras.Full),
        # Kernels
        Tag("Composed", kernels.Composed),
        Tag("Heat", kernels.Heat),
        Tag("Laplacian", kernels.Laplacian),
        Tag("Linear", kernels.Linear),
        Tag("Matern12", kernels.Matern12),
        Tag("Matern32", kernels.Matern32),
        Tag("Matern52", kernels.Matern52),
        Tag("MatrixPolynomial", kernels.MatrixPolynomial),
        Tag("MatrixProduct", kernels.MatrixProduct),
        Tag("MatrixScaled", kernels.MatrixScaled),
        Tag("MatrixSum", kernels.MatrixSum),
        Tag("PatchMean", kernels.PatchMean),
        Tag("Periodic", kernels.Periodic),
        Tag("Polynomial", kernels.Polynomial),
        Tag("Product", kernels.Product),
        Tag("RBF", kernels.RBF),
        Tag("RationalQuadratic", kernels.RationalQuadratic),
        Tag("Scaled", kernels.Scaled),
        Tag("Separable", kernels.Separable),
        Tag("Sum", kernels.Sum),
        Tag("_Function", _Function),
        # Deep models
        Tag("BoundEstimate", models.BoundEstimate),
        Tag("ConvNet", layers.ConvNet),
        Tag("DeepRKHM", models.DeepRKHM),
        Tag("Dense", layers.Dense),
        Tag("KernelLayer", layers.KernelLayer),
        Tag("LayerSpec", layers.LayerSpec),
        Tag("PatchLayer", layers.PatchLayer),
        Tag("PatchSpec", layers.PatchSpec),
        Tag("Predictor", models.Predictor),
        Tag("PushedCenters", PushedCenters),
        Tag("Scaler", models.Scaler, {"warp": None}),
        Tag("Warp", models.Warp),
        # Objectives
        Tag("GramSpectrum", regularizers.GramSpectrum),
        Tag("Objective", Objective),
        Tag("PerronFrobenius", regularizers.PerronFrobenius),
        Tag("RKHMNorm", regularizers.RKHMNorm),
        # Closed forms
        Tag("CenterBasis", CenterBasis),
        Tag("CholeskySystem", CholeskySystem),
        Tag("ClassifierPosterior", gp.ClassifierPosterior),
        Tag("Covariance", Covariance),
        Tag("EmpiricalMeasure", gp.EmpiricalMeasure),
        Tag("Expansion", gp.Expansion),
        Tag("GaussianMeasure", gp.GaussianMeasure),
        Tag("GaussianProcess", gp.GaussianProcess),
        Tag("GaussianProcessClassifier", gp.GaussianProcessClassifier),
        Tag("KernelRidge", gp.KernelRidge),
        Tag("KroneckerSystem", KroneckerSystem),
        Tag("MercerExpansion", gp.MercerExpansion),
        Tag("Posterior", gp.Posterior),
        Tag("UniformMeasure", gp.UniformMeasure),
        # The estimators' models
        Tag("Blend", blend.Blend),
        Tag("BlendClassifier", blend.BlendClassifier),
        Tag("BlendRegressor", blend.BlendRegressor),
        Tag("LocalKriging", blend.LocalKriging),
        Tag("Member", blend.Member),
    ]
)
