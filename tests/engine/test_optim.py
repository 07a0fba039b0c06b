import numpy as np
import pytest

import minigrad as mg
from minigrad import optim
from tests.helpers import assert_close, normal

CASES = [
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 0.1}),
    ("AdamW", {}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "weight_decay": 0.1}),
]


def take_steps(optimizer, steps):
    (p,) = optimizer.parameters
    for step in steps:
        optimizer.zero_grad()
        (p.T**2 * normal(*p.T.shape, seed=step)).sum().backward()
        optimizer.step()
    return p.numpy()


@pytest.mark.parametrize(("name", "options"), CASES)
def test_updates_match_pytorch(device, torch, name, options):
    theirs = torch.tensor(normal(5, 7), requires_grad=True)
    reference = getattr(torch.optim, name)([theirs], **options)
    for step in range(5):
        reference.zero_grad()
        (theirs.T**2 * torch.tensor(normal(7, 5, seed=step))).sum().backward()
        reference.step()
    ours = getattr(optim, name)([mg.nn.Parameter(normal(5, 7), "float64")], **options)
    assert_close(take_steps(ours, range(5)), theirs.detach())


@pytest.mark.parametrize(("name", "options"), [*CASES, ("RMSprop", {"alpha": 0.5, "eps": 0.1})])
def test_a_saved_optimiser_continues_exactly_with_its_settings(tmp_path, name, options):
    first = getattr(optim, name)([mg.nn.Parameter(normal(5, 7))], **options)
    second = getattr(optim, name)([mg.nn.Parameter(take_steps(first, range(3)))])
    mg.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(mg.load(tmp_path / "state"))
    np.testing.assert_array_equal(take_steps(second, range(3, 6)), take_steps(first, range(3, 6)))


def test_a_state_with_no_settings_keeps_the_optimisers_own():
    optimizer = optim.Adam([mg.nn.Parameter([1.0])], betas=(0.5, 0.9))
    optimizer.load_state_dict({"lr": 0.5, "steps": [3], "0.exp_avg": [1.0], "0.exp_avg_sq": [2.0]})
    assert (optimizer.lr, optimizer.betas, optimizer.state_dict()["0.exp_avg_sq"]) == (0.5, (0.5, 0.9), 2)


def test_another_optimisers_state_is_refused_and_changes_nothing():
    parameters = [mg.nn.Parameter([1.0])]
    optimizer = optim.AdamW(parameters)
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=r"this AdamW: see Adam\.betas"):
        optimizer.load_state_dict(optim.Adam(parameters, lr=0.5).state_dict())
    np.testing.assert_equal(optimizer.state_dict(), before)


def test_a_state_for_other_parameters_is_refused():
    first = optim.Adam([mg.nn.Parameter(normal(2, 2))])
    take_steps(first, [0])
    with pytest.raises(ValueError, match=r"0\.exp_avg"):
        optim.Adam([mg.nn.Parameter(normal(3, 2))]).load_state_dict(first.state_dict())


def test_frozen_and_unused_parameters_stay():
    used, frozen, unused = parameters = [mg.nn.Parameter([1.0]) for _ in range(3)]
    frozen.requires_grad = False
    (used * frozen).sum().backward()
    optim.AdamW(parameters).step()
    assert (used.item() < 1, frozen.item(), unused.item(), frozen.grad) == (True, 1, 1, None)


def test_clipping(device):
    a, b = mg.nn.Parameter([0.0, 0.0]), mg.nn.Parameter(0.0)
    a.grad, b.grad = mg.tensor([3e30, 0]), mg.tensor(-4e30)
    assert optim.clip_grad_norm([a, b, a], 10).item() == pytest.approx(5e30)
    assert optim.clip_grad_norm([a, b], 20).item() == pytest.approx(10)
    optim.clip_grad_value([a, b], 7)
    assert_close((a.grad, b.grad), ([6, 0], -7))


def test_schedules():
    assert_close(list(map(optim.linear_decay(1, 6, 2), range(8))), [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0])
    assert_close(list(map(optim.cosine_decay(1, 4, 2, 0.2), range(6))), [0.5, 1, 1, 0.6, 0.2, 0.2])
    assert_close(list(map(optim.step_decay(1, 2, 0.5), range(5))), [1, 1, 0.5, 0.5, 0.25])


def test_one_cycle_matches_pytorch(torch):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1, momentum=0.9)
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=40)
    for step in range(39):
        assert optim.one_cycle(0.01, 40)(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
