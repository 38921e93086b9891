import torch

import opvet
from softsign.ops import softsign


def test_softsign(opvet_device: torch.device) -> None:
    torch.manual_seed(0)
    x = torch.randn(8, 33, device=opvet_device, requires_grad=True)
    opvet.check(softsign, (x,), reference=torch.nn.functional.softsign)
