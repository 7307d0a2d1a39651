"""How a family declares the names that another toolkit gives its tensors."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Fused(NamedTuple):
    """Their tensor holds several of ours, which take turns along its columns."""

    part: int
    shares: tuple[int, ...]
    """The width of each one's turn, in units."""
    unit: int | None = None
    """In columns. With None, each has one turn."""


@dataclass(frozen=True)
class Rule:
    """One of our tensors is `theirs`, side by side. In a table, `{n}` is each layer and `{p}` is weight and bias."""

    ours: str
    theirs: tuple[str, ...]
    qkv_first: bool = False
    """Their columns run by q/k/v and then by head; ours run by head first."""
    transposed: bool = False
    fused: Fused | None = None
    """Only for names that are read, not written."""


@dataclass(frozen=True)
class Names:
    """How one toolkit names one family's tensors."""

    rules: tuple[Rule, ...]
    prefix: str = ""
    """Left out by a model that was saved without its head."""
    tied: tuple[tuple[str, str], ...] = ()
    """Their optional copies, each with the tensor of ours that it must equal, or stands for if it is alone."""
    buffers: str = ""
    """A pattern for tensors that are not weights."""

    def expand(self, layers: int) -> list[Rule]:
        return [
            replace(
                rule,
                ours=rule.ours.format(n=layer, p=part),
                theirs=tuple(self.prefix + name.format(n=layer, p=part) for name in rule.theirs),
            )
            for rule in self.rules
            for layer in (range(layers) if "{n}" in rule.ours else [0])
            for part in (("weight", "bias") if "{p}" in rule.ours else [""])
        ]
