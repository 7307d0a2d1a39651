"""A callback that saves at each new best validation loss, and stops the run after three validations without one.

gpt-static train --plugins examples/early_stopping.py ...
"""

from typing import Any

import gpt_static


@gpt_static.register
class EarlyStopping(gpt_static.Callback):
    patience = 3

    def __init__(self) -> None:
        self.best: float | None = None
        self.waited = 0

    def on_evaluation(self, run: Any, record: Any) -> None:
        if record.split != "valid" or record.loss is None:
            return
        if self.best is None or record.loss < self.best:
            self.best, self.waited = record.loss, 0
            run.save()
        else:
            self.waited += 1
        run.log(best_loss=self.best)
        if self.waited >= self.patience:
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]
