"""A formal verifier for neural networks: prove that no input in a region misbehaves, or find one that does."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from relucid.api.agreement import AgreementReport as AgreementReport
    from relucid.api.agreement import SampleAgreement as SampleAgreement
    from relucid.api.agreement import compare_dataset as compare_dataset
    from relucid.api.batch import BatchRow as BatchRow
    from relucid.api.batch import batch as batch
    from relucid.api.capabilities import supports as supports
    from relucid.api.changes import RobustOptions as RobustOptions
    from relucid.api.checking import Check as Check
    from relucid.api.checking import check as check
    from relucid.api.classifier import radius as radius
    from relucid.api.classifier import reach as reach
    from relucid.api.classifier import robust as robust
    from relucid.api.comparison import compare as compare
    from relucid.api.datasets import RobustnessReport as RobustnessReport
    from relucid.api.datasets import SampleResult as SampleResult
    from relucid.api.datasets import robust_dataset as robust_dataset
    from relucid.api.demonstration import DemoStep as DemoStep
    from relucid.api.demonstration import demo as demo
    from relucid.api.exporting import export as export
    from relucid.api.expressions import maximize as maximize
    from relucid.api.expressions import minimize as minimize
    from relucid.api.expressions import prove as prove
    from relucid.api.expressions import variables as variables
    from relucid.api.extremes import maximize_output as maximize_output
    from relucid.api.extremes import minimize_output as minimize_output
    from relucid.api.fairness import fair as fair
    from relucid.api.features import draft_features as draft_features
    from relucid.api.features import load_features as load_features
    from relucid.api.inputs import DataOptions as DataOptions
    from relucid.api.inputs import ModelOptions as ModelOptions
    from relucid.api.loading import load_network as load_network
    from relucid.api.loading import load_property as load_property
    from relucid.api.noise import NoiseOptions as NoiseOptions
    from relucid.api.options import SearchOptions as SearchOptions
    from relucid.api.paths import plot_paths as plot_paths
    from relucid.api.plots import plot_bisection as plot_bisection
    from relucid.api.plots import plot_relaxation as plot_relaxation
    from relucid.api.plots import plot_sets as plot_sets
    from relucid.api.radii import RadiusReport as RadiusReport
    from relucid.api.radii import SampleRadius as SampleRadius
    from relucid.api.radii import radius_dataset as radius_dataset
    from relucid.api.ranges import DomainOptions as DomainOptions
    from relucid.api.ranges import OutputBounds as OutputBounds
    from relucid.api.ranges import bounds as bounds
    from relucid.api.ranges import compare_domains as compare_domains
    from relucid.api.reduction import reduce as reduce
    from relucid.api.slopes import lipschitz as lipschitz
    from relucid.api.slopes import monotone as monotone
    from relucid.api.studies import Study as Study
    from relucid.api.studies import study as study
    from relucid.api.tuning import Tuning as Tuning
    from relucid.api.tuning import tune as tune
    from relucid.api.verification import verify as verify
    from relucid.api.verification import warmup as warmup
    from relucid.core.errors import InputError as InputError
    from relucid.core.result import Assignment as Assignment
    from relucid.core.result import Bracket as Bracket
    from relucid.core.result import FeatureTable as FeatureTable
    from relucid.core.result import Progress as Progress
    from relucid.core.result import Result as Result
    from relucid.core.result import Witness as Witness
    from relucid.domains.shapes import Star as Star
    from relucid.domains.shapes import Zonotope as Zonotope
    from relucid.expressions.quantity import Condition as Condition
    from relucid.expressions.quantity import Quantity as Quantity
    from relucid.expressions.witness import NamedWitness as NamedWitness
    from relucid.graph.network import Network as Network
    from relucid.reduction.methods import ReduceOptions as ReduceOptions
    from relucid.reduction.reducer import Reduction as Reduction
    from relucid.spec.features import Features as Features
    from relucid.spec.formula import Expression as Expression
    from relucid.spec.formula import Property as Property
    from relucid.spec.formula import X as X
    from relucid.spec.formula import Y as Y
    from relucid.spec.formula import all_of as all_of
    from relucid.spec.formula import any_of as any_of
    from relucid.spec.formula import box as box
    from relucid.spec.specification import Specification as Specification
    from relucid.studies.rne import rne as rne

__version__ = "0.2.0"

# Names are imported on first use, because start-up is most of the time that an easy query takes.
_MODULES = {
    "api.agreement": ("AgreementReport", "SampleAgreement", "compare_dataset"),
    "api.batch": ("BatchRow", "batch"),
    "api.capabilities": ("supports",),
    "api.changes": ("RobustOptions",),
    "api.checking": ("Check", "check"),
    "api.classifier": ("radius", "reach", "robust"),
    "api.comparison": ("compare",),
    "api.datasets": ("RobustnessReport", "SampleResult", "robust_dataset"),
    "api.demonstration": ("DemoStep", "demo"),
    "api.exporting": ("export",),
    "api.extremes": ("maximize_output", "minimize_output"),
    "api.fairness": ("fair",),
    "api.features": ("draft_features", "load_features"),
    "api.expressions": ("maximize", "minimize", "prove", "variables"),
    "api.inputs": ("DataOptions", "ModelOptions"),
    "api.loading": ("load_network", "load_property"),
    "api.noise": ("NoiseOptions",),
    "api.options": ("SearchOptions",),
    "api.paths": ("plot_paths",),
    "api.plots": ("plot_bisection", "plot_relaxation", "plot_sets"),
    "api.radii": ("RadiusReport", "SampleRadius", "radius_dataset"),
    "api.ranges": ("DomainOptions", "OutputBounds", "bounds", "compare_domains"),
    "api.reduction": ("reduce",),
    "api.slopes": ("lipschitz", "monotone"),
    "api.studies": ("Study", "study"),
    "api.tuning": ("Tuning", "tune"),
    "api.verification": ("verify", "warmup"),
    "core.errors": ("InputError",),
    "core.result": ("Assignment", "Bracket", "FeatureTable", "Progress", "Result", "Witness"),
    "spec.features": ("Features",),
    "spec.formula": ("Expression", "Property", "X", "Y", "all_of", "any_of", "box"),
    "expressions.quantity": ("Condition", "Quantity"),
    "expressions.witness": ("NamedWitness",),
    "graph.network": ("Network",),
    "spec.specification": ("Specification",),
    "domains.shapes": ("Star", "Zonotope"),
    "reduction.methods": ("ReduceOptions",),
    "reduction.reducer": ("Reduction",),
    "studies.rne": ("rne",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'relucid' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"relucid.{_HOMES[name]}"), name)
        return globals()[name]
