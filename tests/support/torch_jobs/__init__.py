"""The programs of the ranks that `torch_forks` starts. They run in the interpreter that has PyTorch."""
