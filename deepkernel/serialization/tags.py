"""The classes that a file can name. A tag belongs to the format, and outlives a class's name."""

import functools
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Tag(NamedTuple):
    name: str
    home: str  # where the class lies now. It is a text, since some lie above this part.
    added: Mapping[str, Any] = {}  # fields that earlier files lack, and their values there
    computed: tuple[str, ...] = ()  # fields that files leave out, and `_completed` makes again

    @property
    def cls(self) -> type:
        return pkgutil.resolve_name(self.home)


def indexed(tags: Iterable[Tag]) -> dict[str, Tag]:
    table: dict[str, Tag] = {}
    for tag in tags:
        if any(tag.name == other.name or tag.home == other.home for other in table.values()):
            raise ValueError(f"The tag {tag.name!r}, or its class, stands twice in the table.")
        table[tag.name] = tag
    return table


def _alike(module: str, names: str, **added: Any) -> list[Tag]:
    """Classes whose names still are their tags."""
    return [Tag(name, f"deepkernel.{module}:{name}", added) for name in names.split()]


TAGS = indexed(
    [
        Tag("Frozen", "paramax:NonTrainable"),
        *_alike("parameters", "InUnits Positive PositiveDefinite Unset"),
        *_alike("algebras", "BlockDiagonal Circulant Diagonal Full GroupAlgebra Rectangular"),
        *_alike("kernels", "Heat Laplacian Linear Matern12 Matern32 Matern52 Periodic Polynomial"),
        *_alike("kernels", "RBF RationalQuadratic Composed PatchMean Product Scaled Sum"),
        *_alike("kernels", "MatrixPolynomial MatrixProduct MatrixScaled MatrixSum Separable"),
        *_alike("kernels", "Columnwise Equivariant Invariant Constant SpectralMixture White"),
        *_alike("symmetries", "Conjugation Permutations Rotations Shifts"),
        *_alike("kernels.base", "Columns"),
        *_alike("protocol", "_Function"),
        *_alike(
            "rkhm", "EmpiricalMeasure Expansion GaussianMeasure MercerExpansion UniformMeasure"
        ),
        *_alike("rkhm", "PrincipalComponents"),
        *_alike("transfer", "Dynamics PFOperator TransferOperator"),
        *_alike("transfer.dynamics", "Forecast"),
        *_alike("models.deep_rkhm", "Links"),
        *_alike("layers", "ConvNet Dense KernelLayer PatchLayer PatchSpec"),
        *_alike("layers", "CirculantLayer CirculantSpec EquivariantLayer"),
        *_alike("layers.columns", "ColumnLayer Steps"),
        *_alike("layers.filters", "Filter"),
        *_alike("layers", "LayerSpec", channels=None),
        *(Tag(f"{x}Head", f"deepkernel.heads:{x}") for x in ("Hermitian", "Positive", "UnitTrace")),
        *_alike("models", "BoundEstimate DeepRKHM Predictor Warp"),
        *_alike("models.building", "PushedCenters"),
        *_alike("models", "Scaler", warp=None),
        *_alike("objective", "Objective"),
        *_alike("regularizers", "GramSpectrum PerronFrobenius RKHMNorm"),
        *_alike("gp", "ConstantMean GaussianProcessClassifier KernelRidge LinearMean Path"),
        *_alike("gp", "GaussianProcess", mean=None, solver=None),
        *_alike("gp", "Bernoulli Gaussian NegativeELBO Poisson Softmax StudentT VariationalGP"),
        *_alike("gp", "ConjugateGradients Convergence Estimate Heteroscedastic"),
        *_alike("gp.whitened", "Distribution"),
        *_alike("gp.independent", "Independent"),
        *(Tag(f"{x}Prior", f"deepkernel.priors:{x}") for x in ("Gamma", "LogNormal", "Normal")),
        *_alike("priors", "WithPrior"),
        *_alike("gp.posterior", "CenterBasis"),
        Tag("ClassifierPosterior", "deepkernel.gp:ClassifierPosterior", computed=("factors",)),
        Tag(
            "Posterior",
            "deepkernel.gp:Posterior",
            added=dict.fromkeys(["mean", "scales", "own_noise", "count", "solver", "convergence"]),
            computed=("system",),
        ),
        *_alike("estimators.blend", "ExactLayer Ranks"),
        *_alike("estimators.blend", "Blend", exact={"tuple": []}),
        *_alike("estimators.blend", "Member", stretch=None),
        *_alike("estimators.kriging", "LocalKriging", weights=None),
        *_alike("estimators.columns", "Categories Dates Numbers"),
        *_alike("estimators.encoding", "Encoding"),
        *_alike("estimators.predictors", "Spread"),
        *_alike("estimators.predictors", "BlendClassifier", encoding=None),
        *_alike("estimators.predictors", "BlendRegressor", encoding=None, spread=None),
    ]
)


@functools.cache
def tag_names() -> dict[type, str]:
    return {tag.cls: tag.name for tag in TAGS.values()}
