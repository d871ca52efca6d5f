"""What a worker learns at the top of a step. `KVStore.next_step` gives it."""

import ctypes
import dataclasses
from ctypes import c_int, c_size_t, c_uint32, c_uint64


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    # The job's number for the step that begins now, from 0.
    step: int
    # How many workers take part in it.
    workers: int
    # This worker's place among them, by rank. `batch[place::workers]` is its share of a batch.
    place: int
    # How many of them joined at this boundary, and whether this worker is one of those.
    newcomers: int
    is_newcomer: bool


class CStep(ctypes.Structure):
    """KVScopeStep."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("step", c_uint64),
        ("workers", c_uint32),
        ("place", c_uint32),
        ("newcomers", c_uint32),
        ("is_newcomer", c_int),
    )

    def as_step(self) -> Step:
        return Step(self.step, self.workers, self.place, self.newcomers, bool(self.is_newcomer))
