"""NumPy, PyTorch and JAX behind one `Backend` protocol.

To add a framework, subclass `protocol.Backend` and `autodiff.Autodiff`, and list the backend in
`registry.BACKEND_CLASSES`. `gradcheck` needs the `Backend`; `unroll` also needs the `Autodiff`,
whose step records can subclass `functional.FunctionalStepRecord`.

The conformance suite in `tests/backends/` then runs on it.
"""
