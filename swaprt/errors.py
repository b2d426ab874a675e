"""What swaprt raises. A message names the layer or rank, the cause and the remedy."""


class SwaprtError(Exception):
    """The base of every error that swaprt raises."""

    secondhand = False  # it only passes on what another rank raises


class UsageError(SwaprtError, ValueError):
    """An argument or a call that cannot work as given."""


class VersionError(UsageError):
    """A library is installed in a release that swaprt cannot work with."""


class NoGradientError(UsageError, RuntimeError):
    """backward() on the loss of a step. torch would raise a RuntimeError."""


class UnreplicableError(UsageError):
    """The model or the loss function keeps state that replicas could not share."""


class SplitError(SwaprtError):
    """The model or the loss function does something that cannot be split this way."""


class RemoteValueError(SplitError):
    """Code tried to compute on a value or weight that lives on another rank."""


class PlacementError(SwaprtError, ValueError):
    """The layers cannot be placed as asked, or do not fit."""


class OverBudgetError(PlacementError):
    """No plan keeps every rank within its memory."""


class TooFewLayersError(PlacementError):
    """There are more ranks than places to cut the model."""


class MismatchError(SwaprtError):
    """The split model does not compute what the unsplit one does."""


class OutOfStepError(SwaprtError):
    """The ranks made different calls or got different batches."""


class LinkError(SwaprtError):
    """This rank cannot use a link, so it cannot tell the others either."""


class PeerError(SwaprtError):
    """This rank cannot go on because another one failed."""

    secondhand = True


class PeerLeftError(PeerError, LinkError):
    """Another rank is gone."""


class LostWorkerError(SwaprtError):
    """A worker is gone, and its mirror cannot make up for that."""


class SwapError(SwaprtError):
    """The swap folder cannot take what does not fit in memory."""


class CheckpointError(SwaprtError):
    """A checkpoint, an export or a weights file cannot be written, or cannot be used."""


class ControlError(SwaprtError):
    """A job's coordinator cannot be found, or refused a request."""


def by_name(name: str) -> type[SwaprtError]:
    """The error class that another process reported, or the base class if it is none of ours."""
    found = globals().get(name)
    return found if isinstance(found, type) and issubclass(found, SwaprtError) else SwaprtError
