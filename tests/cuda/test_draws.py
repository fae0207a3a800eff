"""Drawn fits on the emulation. test_on_card.py has larger ones."""

import pytest

from gramfit._backends.cuda.card import Card
from tests.cuda import draws, emulator


@pytest.mark.parametrize("seed", range(60))
def test_drawn_fits_agree_with_qr(emulate, seed):
    route = ["whole", "segments", "whole", "panels", "scalar"][seed % 5]
    emulate(emulator.new_card(route, kind=Card))
    draws.drawn(seed, cells=20_000, widest=257).check(lambda a: a)
