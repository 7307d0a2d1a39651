"""How a family declares the names that another toolkit gives its tensors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """One of our tensors is `theirs`, side by side. In a table, `{n}` is each layer and `{p}` is weight and bias."""

    ours: str
    theirs: tuple[str, ...]
    qkv_first: bool = False
    """Their columns run by q/k/v and then by head; ours run by head first."""
    transposed: bool = False


@dataclass(frozen=True)
class Names:
    """How one toolkit names one family's tensors."""

    rules: tuple[Rule, ...]
    prefix: str = ""
    """Left out by a model that was saved without its head."""
    tied: tuple[tuple[str, str], ...] = ()
    """Their optional copies, each with the tensor of ours that it must equal."""
    buffers: str = ""
    """A pattern for tensors that are not weights."""

    def expand(self, layers: int) -> list[Rule]:
        return [
            Rule(
                rule.ours.format(n=layer, p=part),
                tuple(self.prefix + name.format(n=layer, p=part) for name in rule.theirs),
                rule.qkv_first,
                rule.transposed,
            )
            for rule in self.rules
            for layer in (range(layers) if "{n}" in rule.ours else [0])
            for part in (("weight", "bias") if "{p}" in rule.ours else [""])
        ]
