"""PyTorch jobs, with a cause in a worker's phases, in the spread of work, in the input or in the network.

`scenarios` draws the plans, `job` runs one, and `score` judges its report. Those need no PyTorch. A job's
own processes start in `fork_server`, `launcher` or `worker`, and run one of the `trainers`.
"""
