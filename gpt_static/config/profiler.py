"""The settings inside --profiler_options."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpt_static.config.options import all_options, from_values, option, unknown_names
from gpt_static.errors import InputError


@dataclass(frozen=True)
class ProfilerOptions:
    """Profiler."""

    batch_range: str = option("[10,20]", help="Trace from after the first of these steps to the end of the second.")
    profile_path: Path | None = option(  # noqa: RUF009
        None, help="The trace. By default, profile.json in --output_dir. Workers after the first add their rank."
    )
    state: Literal["All", "CPU", "GPU"] = option("All", help="`CPU` leaves a GPU's kernels out.")
    exit_on_finished: bool = option(True, help="Save and end the run once the trace is written.")
    sorted_key: str | None = option(None, help="No effect: the trace viewer sorts.")
    tracer_option: str | None = option(None, help="No effect: every op is traced.")

    @property
    def steps(self) -> range:
        """The traced steps."""
        found = re.fullmatch(r"\[(\d{1,18}),(\d{1,18})\]", self.batch_range.replace(" ", ""))
        if not found or int(found[1]) >= int(found[2]):
            raise InputError(f"batch_range is {self.batch_range!r}, but must be two rising steps, like [10,20].")
        return range(int(found[1]) + 1, int(found[2]) + 1)


def parse_profiler_options(text: str) -> ProfilerOptions:
    pairs = [part.partition("=") for part in text.split(";") if part.strip()]
    values = {key.strip(): value.strip() for key, _, value in pairs}
    known = [flag.name for flag in all_options(ProfilerOptions)]
    try:
        if unknown := unknown_names(values, known, "there is no key"):
            raise InputError(f"{' '.join(unknown)} The keys are {', '.join(known)}.")
        options = from_values(ProfilerOptions, values)
        options.steps  # noqa: B018
    except InputError as error:
        raise InputError(f"--profiler_options: {str(error).removeprefix('--')}") from None
    return options
