"""Modules whose rows the servers hold and update.

`embedding` and `collection` have the public modules, and `module` what they share. A module's rows are in
`growing` tables, or in a `fixed` row-sparse key. Their gradient waits for the next step: `proxy_gradient`
shows it to PyTorch as a parameter's, and `plain_gradient` does not. Both learn from `passes` which backward
pass is running. `join` lets a worker run out of data.
"""
