"""A run that goes on keeps what its budget chose, whatever the machine's speed is now."""

from dataclasses import replace
from pathlib import Path

from gpt_static.checkpoint.run_folder import saved_steps
from gpt_static.config.budget import CHOSEN, parse_duration
from gpt_static.config.file import read_flags
from gpt_static.config.train import TrainConfig, given_flags, train_config
from gpt_static.errors import InputError
from gpt_static.train.report.run_config import RUN_CONFIG

_LAYOUT = (
    "dp_degree",
    "sharding_degree",
    "pp_degree",
    "virtual_pp_degree",
    "mp_degree",
    "cp_degree",
    "ep_degree",
    "pp_schedule",
)


def recall(config: TrainConfig, workers: int | None) -> TrainConfig:
    """`config` itself, unless it leaves choices to a budget and resumes a run."""
    files = config.files
    folder = files.output_dir if files.resume == "auto" else Path(files.resume).parent
    if not config.has_open_choices or files.resume == "never" or not saved_steps(folder):
        return config
    path = folder / RUN_CONFIG
    then = train_config(read_flags(path, TrainConfig)) if path.exists() else None
    if then is None or then.loop.time_budget is None:
        raise InputError(
            f"{folder} holds a run, but no record of choices by --time_budget. "
            "Go on with the flags that it began with, or use another --output_dir."
        )
    if parse_duration(then.loop.time_budget) != parse_duration(config.loop.time_budget or ""):
        raise InputError(
            f"The run in {folder} was planned for --time_budget {then.loop.time_budget}. Change it back, and give "
            "--max_steps to go further; or use another --output_dir."
        )
    given, stored = given_flags(config), given_flags(then)
    kept = {name: stored[name] for name in CHOSEN if name in stored}
    if "num_train_epochs" in given:
        kept.pop("max_steps", None)
    now = config.parallel
    others = now.sharding_degree * now.replica_workers
    now = replace(now, dp_degree=now.dp_degree or (workers or others) // others)
    if "global_batch_size" in given or any(getattr(now, name) != getattr(then.parallel, name) for name in _LAYOUT):
        kept["micro_batch_size"] = "auto"
    return replace(train_config(kept | given), given=config.given | set(CHOSEN))
