"""Measures kvscope beside stock MXNet, Open MPI, gloo, TorchRec and bare TCP. Run it with scripts/bench."""
