"""Makes `allennlp train` take turns: --include-package benchmarks.turn_callback."""

from typing import Any

from allennlp.training.callbacks import TrainerCallback

from benchmarks.turns import Turns


@TrainerCallback.register("take_turns")
class TakeTurns(TrainerCallback):
    def on_start(self, *args: Any, **kwargs: Any) -> None:
        self._turns = Turns()

    def on_batch(self, *args: Any, is_training: bool, **kwargs: Any) -> None:
        if is_training:
            self._turns.step_finished()
