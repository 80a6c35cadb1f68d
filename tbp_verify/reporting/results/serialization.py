"""Conversion between the result types and report.json."""

from pathlib import Path
from typing import Any

from cattrs import BaseValidationError, override, transform_error
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn
from cattrs.preconf.json import make_converter

from tbp_verify.core.errors import InputError
from tbp_verify.models.recipes import Recipe
from tbp_verify.rendering.output import read_report_json
from tbp_verify.reporting.results import Results
from tbp_verify.reporting.results.cases import StoredCase
from tbp_verify.reporting.results.run_info import Options

_RENAMED: dict[str, Any] = {"causes": override(rename="anatomy")}

CONVERTER = make_converter()
CONVERTER.register_structure_hook(Recipe, lambda fields, _: Recipe(**fields))
CONVERTER.register_unstructure_hook(Recipe, lambda recipe: dict(vars(recipe)))
# A stored case omits the keys that do not apply to it.
CONVERTER.register_unstructure_hook(
    StoredCase, make_dict_unstructure_fn(StoredCase, CONVERTER, _cattrs_omit_if_default=True)
)
CONVERTER.register_structure_hook(Results, make_dict_structure_fn(Results, CONVERTER, **_RENAMED))
CONVERTER.register_unstructure_hook(
    Results, make_dict_unstructure_fn(Results, CONVERTER, **_RENAMED)
)


def load_report(path: Path) -> tuple[Results, Options, str]:
    """Return the results, the options and the NumPy version that a report.json stores."""
    document = read_report_json(path, "report")
    try:
        options = CONVERTER.structure(document["run"]["options"], Options)
        results = CONVERTER.structure(document["results"], Results)
        return results, options, document["run"]["versions"]["numpy"]
    except (BaseValidationError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is damaged: {transform_error(error)[0]}; generate the report again"
        ) from error
