"""`opvet fuzz`: random module graphs against export, unflatten and compile.

A Program is data. It is rendered to a Script, which a worker process runs, and a reproducer is that
same Script with one comparison left in. Only `preload`, `execute` and `probe` import torch.
"""
