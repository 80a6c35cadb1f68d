"""The origin of a measurement's weights and output cotangents, as `report.json` records it."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Source:
    """The base class. `signal` is the tag that identifies the subclass in JSON."""

    signal: str


@dataclass(frozen=True, kw_only=True)
class WatchSource(Source):
    """The cotangents were recorded from a PyTorch backward pass."""

    signal: str = field(default="backward", init=False)
    drift: float  # the relative error of our forward values against the module's


@dataclass(frozen=True, kw_only=True)
class FileSource(Source):
    """The weights and the inputs were read from files."""

    weights: str
    layer: str
    data: str
    left_out: int  # the number of trailing sequences that do not fill a batch


@dataclass(frozen=True, kw_only=True)
class TargetsSource(FileSource):
    """The cotangents come from a loss between the readout and `--targets`."""

    signal: str = field(default="targets", init=False)
    readout: str
    loss: str
    last: bool


@dataclass(frozen=True, kw_only=True)
class SignalFileSource(FileSource):
    """The cotangents were read from `--signal`."""

    signal: str = field(default="file", init=False)
    file: str


@dataclass(frozen=True, kw_only=True)
class RandomSignalSource(FileSource):
    """The cotangents are standard normal noise."""

    signal: str = field(default="random", init=False)
    seed: int
