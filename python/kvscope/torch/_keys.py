"""Which keys the backend's tensors go through. A key has one size for ever, and the servers keep its value.

DistributedDataParallel's buckets get a key each, so that a key's nth round is the nth step, as reports and
`kvscope status` assume. Any other tensor is cut into pieces of a few standard sizes, whose keys all share.

Ranks never compare their choices. So these depend only on what all ranks have in common, which is mostly the
order and the sizes of their sums.
"""

from collections import Counter

import torch

# With this many elements a key is split over the servers.
_WHOLE_PIECE = 1 << 20
# Pieces of one size take turns on this many keys, since a key has only one round open.
_WHOLE_PIECE_KEYS = 8
_SMALL_PIECE_KEYS = 4
_LEAST_LARGE_PIECE = 1 << 16
# A model's buckets are regrouped once, which makes twice its size. Buckets past these bounds go in pieces.
_MOST_MODELS = 3
_MOST_BUCKET_KEYS = 1024
_GPU_PART_BYTES = 8 << 20


def bucket_parts(key: str, bucket: torch.Tensor) -> list[tuple[str, int]]:
    """A large bucket on a GPU has several keys, so that a server sums it on several threads."""
    count = max(1, bucket.nbytes // _GPU_PART_BYTES) if bucket.is_cuda else 1
    ends = [bucket.numel() * part // count for part in range(count + 1)]
    return [(f"{key}.{part}" if count > 1 else key, ends[part + 1] - ends[part]) for part in range(count)]


def piece_lengths(length: int) -> list[int]:
    """Whole pieces, and then one for each hexadecimal digit of the rest.

    The first of those joins the last whole piece, so that little is left too small to be split.
    """
    whole = max(0, length // _WHOLE_PIECE - 1)
    rest = length - whole * _WHOLE_PIECE
    digits = [rest & ~0xFFFF, rest & 0xF000, rest & 0xF00, rest & 0xF0, rest & 0xF]
    return [_WHOLE_PIECE] * whole + [digit for digit in digits if digit]


class Keys:
    def __init__(self) -> None:
        # By type, length, and place among the equal buckets of one backward pass.
        self._bucket_keys: dict[tuple[torch.dtype, int, int], str] = {}
        self._bucket_key_bytes = 0
        # The most that a bucket has had, or a pass that has ended. Either may be a whole model.
        self._model_bytes = 0
        self._pass_bytes = 0
        self._pieces: Counter[tuple[torch.dtype, int]] = Counter()
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._pass = object()
        self._model_bytes = max(self._model_bytes, self._pass_bytes)
        self._pass_bytes = 0
        self._buckets: Counter[tuple[torch.dtype, int]] = Counter()

    def cut(self, tensor: torch.Tensor) -> list[tuple[str, int]]:
        # Under `Join`, a rank with no data left sums new buckets of zeros, and cannot tell by those when a
        # pass begins. But there every rank sums one element before each.
        if tensor.numel() == 1:
            self._begin_pass()
        return [(self._piece_key(tensor.dtype, length), length) for length in piece_lengths(tensor.numel())]

    def _piece_key(self, dtype: torch.dtype, length: int) -> str:
        turns = _SMALL_PIECE_KEYS if length < _LEAST_LARGE_PIECE else 1
        turn = self._pieces[dtype, length]
        self._pieces[dtype, length] = (turn + 1) % (_WHOLE_PIECE_KEYS if length == _WHOLE_PIECE else turns)
        return f"{str(dtype).removeprefix('torch.')}[{length}].{turn}"

    def cut_bucket(self, bucket: torch.Tensor) -> list[tuple[str, int]]:
        storage = bucket.untyped_storage()
        if getattr(storage, "_kvscope_pass", None) is self._pass:
            self._begin_pass()
        storage._kvscope_pass = self._pass
        # What a step sums beside its gradients then has the same keys in each.
        self._pieces.clear()

        size = bucket.dtype, bucket.numel()
        place = *size, self._buckets[size]
        self._buckets[size] += 1
        self._pass_bytes += bucket.nbytes
        self._model_bytes = max(self._model_bytes, bucket.nbytes)
        if place not in self._bucket_keys:
            is_too_large = self._bucket_key_bytes + bucket.nbytes > _MOST_MODELS * self._model_bytes
            if is_too_large or len(self._bucket_keys) == _MOST_BUCKET_KEYS:
                return self.cut(bucket)
            self._bucket_keys[place] = f"bucket{len(self._bucket_keys)}"
            self._bucket_key_bytes += bucket.nbytes
        return bucket_parts(self._bucket_keys[place], bucket)
