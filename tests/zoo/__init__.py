"""Small recurrent networks with hand-written backward passes, correct and with injected faults."""

from zoo.catalogue import FAULTS, Fault, sample_correct_program
from zoo.network import Network, Program

__all__ = ["FAULTS", "Fault", "Network", "Program", "sample_correct_program"]
