"""The compiled engine: it translates a model to instruction tables that one numba loop executes.

`forward_plan` and `backward_plan` emit the instructions once per model and rule, `layout` assigns
their buffer offsets once per set of sizes, and `kernel` executes them. `linearization` is the
interface to the rest of the package.
"""

import gc
from importlib import import_module

from tbp_verify.core import limits


def _load_kernel() -> None:
    """Import the kernel, which compiles it or loads it from numba's cache."""
    # LLVM aborts the process if an allocation fails, so check the available memory first.
    limits.check_resource_limits(
        "loading the compiler", float_count=40e6, sizes_to_reduce="the memory use of this process"
    )
    # numba creates many long-lived objects; garbage collection is a fifth of its import time.
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        import_module(f"{__name__}.kernel")
    finally:
        if was_gc_enabled:
            gc.enable()


_load_kernel()
