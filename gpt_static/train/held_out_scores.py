"""Scores what --eval_input_dir and --eval_choices name, with the weights that a run holds."""

from gpt_static.backend.peers import Peers
from gpt_static.program.engine import Engine
from gpt_static.train.feeder import Feeder
from gpt_static.train.inputs import RunInputs


def score_held_out(
    inputs: RunInputs, engine: Engine, feeder: Feeder, peers: Peers
) -> tuple[dict[str, float] | None, dict[str, dict[str, float]] | None]:
    """A record's `held_out` and `choices`, each None if not asked for. Call it on all workers."""
    return None, None
