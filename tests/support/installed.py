"""Checks the installation that this interpreter has. Run it outside the checkout, with `python -I`."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import kvscope

# Each worker has the data for one of two weights, and learns the other through the servers.
WORKER = """
import kvscope, numpy
kv, weights = kvscope.kv.create("dist_sync"), numpy.zeros(2)
kv.init(0, weights)
kv.set_optimizer(kvscope.optimizer.SGD(learning_rate=0.5))
features, label = numpy.eye(2)[kv.rank], 2 + kv.rank
for _ in range(30):
    kv.pushpull(0, (features @ weights - label) * features, out=weights)
print(weights.round(3).tolist())
"""

package, command = Path(kvscope.__file__).parent, Path(sys.prefix, "bin", "kvscope")
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert str(package / "libkvscope.so") in Path("/proc/self/maps").read_text()
assert kvscope.__version__ == importlib.metadata.version("kvscope")
# This interpreter lacks PyTorch, so the entry point has an error to keep to itself.
[entry_point] = importlib.metadata.entry_points(group="torch.backends")
entry_point.load()()
assert Path(sys.modules[entry_point.module].__file__ or "").is_relative_to(sys.prefix)
launch = [str(command), "launch", "-n", "2", "-s", "1", "--", sys.executable, "-I", "-c", WORKER]
assert subprocess.check_output(launch, text=True, timeout=120).count("[2.0, 3.0]") == 2
