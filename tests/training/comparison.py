"""Train a model with Apollo and with eager PyTorch, and compare."""

from dataclasses import dataclass

import pytest
import torch


@dataclass
class Run:
    losses: list
    gradients: dict
    """Those of the first step."""
    buffers: dict
    """After the first step."""
    plans: list


def train(model, make_optimizer, batches, loss_of=lambda model, batch: model(*batch), options=None):
    """Compiled with `options`, or eagerly without."""
    run = Run([], {}, {}, [])
    optimizer = make_optimizer(model.parameters())
    forward, update = model, optimizer.step
    if options is not None:
        torch.compiler.reset()
        options = options | {"on_plan": run.plans.append}
        forward, update = (torch.compile(f, backend="apollo", options=options) for f in (forward, update))
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(forward, batch)
        loss.backward()
        if not run.losses:
            run.gradients = {name: weight.grad.clone() for name, weight in model.named_parameters()}
            run.buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        update()
        run.losses.append(loss.item())
    return run


def assert_same_gradients(actual, expected):
    # Some gradients are zero but for rounding, such as that of a bias under a softmax.
    floor = 1e-6 * max(gradient.abs().max().item() for gradient in expected.gradients.values())
    for name, gradient in expected.gradients.items():
        error = (actual.gradients[name] - gradient).abs().max().item()
        assert error <= 2e-4 * gradient.abs().max().item() + floor, name


def assert_same_losses(actual, expected, tolerance=2e-5):
    assert actual.losses == pytest.approx(expected.losses, rel=tolerance)


def operators_in_torch(run):
    return {kernel.operators[0].op for plan in run.plans for kernel in plan.fallbacks}
