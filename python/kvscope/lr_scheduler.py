"""Learning-rate schedules for `kvscope.optimizer`.

The arguments are in MXNet's order. One that is None has the library's default, and `base_lr` is then the
optimizer's rate.
"""

from collections.abc import Sequence

__all__ = ["CosineScheduler", "FactorScheduler", "LRScheduler", "MultiFactorScheduler", "PolyScheduler"]


class LRScheduler:
    """The name and settings of one of the library's schedules. `base_lr` is the optimizer's rate."""

    def __init__(self, name: str, settings: dict[str, object]) -> None:
        self._settings: dict[str, object] = {"lr_scheduler": name}
        for key, value in settings.items():
            if value is not None:
                self._settings["learning_rate" if key == "base_lr" else f"lr_scheduler.{key}"] = value


def _common(
    base_lr: float | None, steps: int | None, begin_lr: float | None, mode: str | None
) -> dict[str, object]:
    return {"base_lr": base_lr, "warmup_steps": steps, "warmup_begin_lr": begin_lr, "warmup_mode": mode}


class FactorScheduler(LRScheduler):
    def __init__(
        self,
        step: float,
        factor: float = 1,
        stop_factor_lr: float | None = None,
        base_lr: float | None = None,
        warmup_steps: int | None = None,
        warmup_begin_lr: float | None = None,
        warmup_mode: str | None = None,
    ) -> None:
        common = _common(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        super().__init__(
            "factor", {"step": step, "factor": factor, "stop_factor_lr": stop_factor_lr, **common}
        )


class MultiFactorScheduler(LRScheduler):
    def __init__(
        self,
        step: Sequence[float],
        factor: float = 1,
        base_lr: float | None = None,
        warmup_steps: int | None = None,
        warmup_begin_lr: float | None = None,
        warmup_mode: str | None = None,
    ) -> None:
        common = _common(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        super().__init__("multifactor", {"step": ",".join(map(str, step)), "factor": factor, **common})


class PolyScheduler(LRScheduler):
    def __init__(
        self,
        max_update: int,
        base_lr: float | None = None,
        pwr: float | None = None,
        final_lr: float | None = None,
        warmup_steps: int | None = None,
        warmup_begin_lr: float | None = None,
        warmup_mode: str | None = None,
    ) -> None:
        common = _common(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        super().__init__("poly", {"max_update": max_update, "pwr": pwr, "final_lr": final_lr, **common})


class CosineScheduler(LRScheduler):
    def __init__(
        self,
        max_update: int,
        base_lr: float | None = None,
        final_lr: float | None = None,
        warmup_steps: int | None = None,
        warmup_begin_lr: float | None = None,
        warmup_mode: str | None = None,
    ) -> None:
        common = _common(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        super().__init__("cosine", {"max_update": max_update, "final_lr": final_lr, **common})
