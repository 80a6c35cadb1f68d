"""Reports an exception from a user's code as an `InputError` that names the cause."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tbp_verify.backends.arrays import is_instance_of_loaded_type
from tbp_verify.core.errors import InputError, describe_exception
from tbp_verify.core.formatting import escape_unprintable, format_list


def make_hidden_state_error(evidence: str, changed_attributes: Sequence[str] = ()) -> InputError:
    """Return the exception for a step whose result depends on more than its arguments."""
    names = dict.fromkeys(changed_attributes)
    attributes = f" (it changes {format_list(names, 4)})" if names else ""
    return InputError(
        escape_unprintable(
            f"step keeps state outside `state`{attributes}: {evidence}; pass in and return every "
            "value that the next step reads, starting from zeros if a layer takes None to mean "
            "its stored state"
        )
    )


@contextmanager
def wrap_user_errors(source: str) -> Iterator[None]:
    """Re-raise an exception as an `InputError` that names `source`, with itself as the cause."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        if is_instance_of_loaded_type(error, "torch", "OutOfMemoryError"):
            raise
        if is_instance_of_loaded_type(error, "jax.errors", "UnexpectedTracerError"):
            raise make_hidden_state_error("it stores a value that JAX has traced") from error
        if "use_reentrant=True" in str(error):
            raise InputError(
                "step uses a reentrant checkpoint, which does not support torch.autograd.grad; "
                "pass use_reentrant=False"
            ) from error
        if "through the graph a second time" in str(error):
            raise InputError(
                "the state, the data or a tensor that step reads was computed from the weights, "
                "and a backward() has since freed its graph; analyse the case before that call, "
                "or recompute the tensor and call unroll again"
            ) from error
        hint = "; with NumPy params, write step with autograd.numpy" * ("ArrayBox" in str(error))
        raise InputError(f"{source} raised {describe_exception(error)}{hint}") from error
