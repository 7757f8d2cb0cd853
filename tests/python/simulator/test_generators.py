"""What these assert holds on a real GPU too."""

import copy
import pickle

import pytest
import torch


def draw(generator=None):
    return torch.rand(4, device="cuda", generator=generator).tolist()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))])
def test_a_copy_goes_on_where_the_original_is(duplicate):
    generator = torch.Generator(device="cuda").manual_seed(3)
    first = draw(generator)
    same = duplicate(generator)
    assert draw(same) == draw(generator) != first


def test_it_takes_the_state_of_a_real_gpu():
    def after(seed, offset):
        torch.cuda.set_rng_state(torch.tensor([seed, offset]).view(torch.uint8))
        return torch.cuda.initial_seed(), draw()

    assert after(7, 8) == after(7, 8) != after(7, 16)
    assert after(7, 8)[0] == 7


def test_the_class_is_torchs_own():
    class Named(torch.Generator):
        def name(self):
            return self.device.type

    assert type(torch.Generator("cuda")) is type(torch.default_generator) is torch.Generator
    assert (Named().name(), Named("cuda").name()) == ("cpu", "cuda")
