"""Watches a whole program, keeps the first call of each operator, and puts it through `check`.

The process under watch writes to a journal, and another turns that into the report, so that a crash
loses nothing. Only keeper, stash, replay and isolation import torch.
"""
