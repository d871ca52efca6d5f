"""Makes the name `kvscope` known to `torch.distributed`. PyTorch calls `autoload` while it is being imported.

It lies outside the package so that a program that never uses the backend loads neither NumPy nor the library.
"""

from typing import Any

NAME = "kvscope"


def _create_group(options: Any, group_options: object) -> Any:
    from kvscope.torch._group import create_group

    return create_group(options, group_options)


class _Plugins(dict[str, Any]):
    """PyTorch's table of backends, with ours left out of `keys`.

    If `keys` gives anything, PyTorch leaves a group such as `cpu:gloo` without a default backend. Installing
    kvscope must not change those groups.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != NAME.upper()}.keys()


def register() -> None:
    import torch.distributed

    if torch.distributed.is_available():
        backends = torch.distributed.Backend
        backends.register_backend(NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
        backends._plugins = _Plugins(backends._plugins)


def autoload() -> None:
    """An exception would fail `import torch`. `import kvscope.torch` raises it for those who care."""
    try:
        register()
    except Exception:
        return
