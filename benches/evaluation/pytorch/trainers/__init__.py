"""Training scripts in the styles of different users. Each has `train(worker)`, and `catalog` lists them.

None marks a step or a phase for kvscope. They call `worker.faults` wherever a cause can be planted, in
healthy jobs too, and `worker.end_step` at the end of the loop.
"""
