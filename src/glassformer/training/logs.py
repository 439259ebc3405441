"""Listeners that keep a run's numbers: as JSON Lines, and for TensorBoard."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from glassformer.errors import UserError
from glassformer.training.events import Event, Stepped, Validated


def metrics_lines(events: Iterable[Stepped | Validated]) -> str:
    ordered = sorted(events, key=lambda event: event.step)
    return "".join(json.dumps({"step": x.step} | asdict(x)) + "\n" for x in ordered)


class TensorBoardLog:
    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UserError("--tensorboard needs its package: pip install tensorboard.") from None
        self._writer = SummaryWriter(folder)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Stepped | Validated):
            for name, value in asdict(event).items():
                if isinstance(value, dict):
                    self._add_loads(value, event.step)
                elif value is not None and name not in ("step", "steps"):
                    self._writer.add_scalar(name, value, event.step)

    def _add_loads(self, loads: dict[str, list[float]], step: int) -> None:
        for path, shares in loads.items():
            for expert, share in enumerate(shares):
                self._writer.add_scalar(f"expert_loads/{path}/{expert}", share, step)

    def close(self) -> None:
        self._writer.close()
