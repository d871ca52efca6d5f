"""How much of its speed a job keeps while its nodes are killed and replaced. `scripts/churn` runs this.

`trainer` is one model under each system, `systems` starts their jobs, and `progress` reads the workers' logs.
"""
