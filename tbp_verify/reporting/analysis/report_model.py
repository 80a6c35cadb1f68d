"""The model under analysis, and the construction of its cases from recipes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from tbp_verify.backends.randomness import seed_global_generators
from tbp_verify.backends.user_errors import wrap_user_errors
from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.gradients import AnyCase
from tbp_verify.models.activations import ACTIVATIONS
from tbp_verify.models.architecture import Model
from tbp_verify.models.builtin import resolve_model
from tbp_verify.models.case import Case
from tbp_verify.models.recipes import Recipe
from tbp_verify.reporting.results.description import ModelKind

CaseFactory = Callable[[Recipe], AnyCase]
ModelLike = str | Model | CaseFactory


@dataclass(frozen=True)
class ReportModel:
    """A model whose `source` is a built-in model's name, a user's `Model` or a case factory."""

    name: str
    source: ModelLike

    @property
    def architecture(self) -> Model | None:
        """The gates and stages, or None for a case factory."""
        return None if callable(self.source) else resolve_model(self.source)

    @property
    def kind(self) -> ModelKind:
        if isinstance(self.source, str):
            return "built in"
        return "function" if callable(self.source) else "Model"

    @contextmanager
    def open_case(self, recipe: Recipe, window: Array | None = None) -> Iterator[AnyCase]:
        """Build a case, and seed the global generators (for dropout) until the block exits.

        Args:
            recipe: Defines the weights, and the data unless `window` is given.
            window: Rows of a series, each of which is the target of the previous row.

        Yields:
            The case.

        Raises:
            InputError: If the block raises one. The recipe is added to its message.
        """
        try:
            with seed_global_generators(recipe.seed) if callable(self.source) else nullcontext():
                yield self._build_case(recipe, window)
        except InputError as error:
            fields = _format_non_default_fields(recipe)
            remedy = "; use --set FIELD=VALUE to fix a field at a supported value" if fields else ""
            raise InputError(f"on Recipe({fields}): {error}{remedy}") from error.__cause__

    def _build_case(self, recipe: Recipe, window: Array | None) -> AnyCase:
        if callable(self.source):
            # The recipe names a built-in model, so the factory can take data from `recipe.case()`.
            with wrap_user_errors(f"model {self.name!r}, called with a Recipe,"):
                return self.source(replace(recipe, model=Recipe.model))
        model = resolve_model(self.source)
        if window is None:
            return replace(recipe, model=model).case()
        column_count = window.shape[1]
        params = replace(recipe, model=model, inputs=column_count, outputs=column_count).params()
        # Standardized values exceed the range of a sigmoid, so targets get the same activation.
        activation = ACTIVATIONS[model.readout.activation if model.readout else "identity"]
        return Case(model, params, window[:-1], activation.function(window[1:]))


def _format_non_default_fields(recipe: Recipe) -> str:
    return ", ".join(
        f"{name}={value!r}"
        for name, value in vars(recipe).items()
        if name != "model" and value != getattr(Recipe, name)
    )
