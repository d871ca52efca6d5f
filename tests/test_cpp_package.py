"""Our servers run the optimizers that MXNet's C++ package sends as `key=value` lines.

The package is not in MXNet's wheel. So a stock worker sends the lines, and the expected weights come from
the operators that the package calls with them, or from the Python class with the same formula.
"""

import numpy as np
import pytest

from support.cluster import STOCK

TUNED = {"lr": "0.07", "wd": "0.03", "rescale_grad": "0.6", "clip_gradient": "1.1"}
ADAM = {"beta1": "0.9", "beta2": "0.999", "epsilon": "1e-08"}
# The type, its parameters, and its operator with the number of state arrays.
CASES = {
    "defaults": ("sgd", {"lr": "0.01f", "wd": "0.f"}, ("sgd_update", 0)),
    "momentum": ("sgd", {**TUNED, "momentum": "0.8"}, ("sgd_mom_update", 1)),
    "signsgd": ("signum", TUNED, ("signsgd_update", 0)),
    "signum": ("signum", {**TUNED, "momentum": "0.7", "wd_lh": "0.02"}, ("signum_update", 1)),
    "rmsprop": (
        "rmsprop",
        {**TUNED, "gamma1": "0.9", "gamma2": "0.9", "epsilon": "1e-08"},
        ("rmspropalex_update", 3),
    ),
    "adam": ("adam", {**TUNED, **ADAM}, ("adam_update", 2)),
    "adagrad": ("adagrad", {**TUNED, "eps": "1e-07"}, None),
    "adadelta": ("adadelta", {**TUNED, "rho": "0.9", "epsilon": "1e-05"}, None),
}
FIRST, *GRADIENTS = np.random.default_rng(0).normal(size=(7, 12)).astype("f")


def expected_weights(opt_type, parameters, operator):
    import mxnet as mx

    weight = mx.nd.array(FIRST)
    numbers = {name: float(value.removesuffix("f")) for name, value in parameters.items()}
    if operator:
        name, state_count = operator
        states = [mx.nd.zeros_like(weight) for _ in range(state_count)]
        for gradient in GRADIENTS:
            getattr(mx.nd, name)(weight, mx.nd.array(gradient), *states, out=weight, **numbers)
    else:
        rate = numbers.pop("lr")
        update = mx.optimizer.get_updater(mx.optimizer.create(opt_type, learning_rate=rate, **numbers))
        for gradient in GRADIENTS:
            update(0, mx.nd.array(gradient), weight)
    return weight.asnumpy()


@pytest.fixture(scope="module")
def weights(module_cluster):
    def work(kv):
        seen = {}
        for key, (name, (opt_type, parameters, operator)) in enumerate(CASES.items()):
            lines = sorted(map("=".join, {**parameters, "opt_type": opt_type}.items()))
            kv.send_command(0, "\n".join(lines))
            kv.init(key, FIRST)
            for gradient in GRADIENTS:
                kv.push(key, gradient)
            seen[name] = kv.pull(key), expected_weights(opt_type, parameters, operator)
        return seen

    return module_cluster.run(work, workers=[STOCK], servers=1).results[0]


@pytest.mark.parametrize("name", CASES)
def test_key_value_lines_set_the_optimizer(weights, name):
    actual, expected = weights[name]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
