"""`python -m tbp_verify`, for launchers such as `torchrun -m tbp_verify run train.py`."""

from tbp_verify.cli import main

if __name__ == "__main__":
    main()
