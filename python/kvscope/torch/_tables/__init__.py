"""Modules whose rows the servers hold and update.

`embedding` and `collection` have the public modules, and `module` what they share. A module's rows are in
`growing` tables, or in a `fixed` row-sparse key. `gradient` shows PyTorch the gradient that waits for the
next step, and `join` lets a worker run out of data.
"""
