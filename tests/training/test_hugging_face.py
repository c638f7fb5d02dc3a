import copy
from functools import partial

import pytest
import torch
import transformers

from tests.training.comparison import assert_same_gradients, assert_same_losses, operators_in_torch, train


@pytest.mark.slow
def test_an_unmodified_language_model_trains_like_eager():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_inner": 32, "n_layer": 1, "n_head": 2}
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).train()
    batches = []
    for _ in range(20):
        words, present = torch.randint(8, (4, 16)), torch.arange(16) < torch.randint(8, 16, (4, 1))
        labels = words.masked_fill(~present, -100)
        batches.append({"input_ids": words, "attention_mask": present.long(), "labels": labels})

    adamw = partial(torch.optim.AdamW, lr=1e-3)
    eager, ours = (
        train(copy.deepcopy(model), adamw, batches, lambda model, batch: model(**batch).loss, options)
        for options in (None, {"library": "always"})
    )
    assert_same_gradients(ours, eager)
    assert_same_losses(ours, eager)
    assert ours.losses[-1] < 0.9 * ours.losses[0]
    assert len(ours.plans) >= 3
    assert operators_in_torch(ours) <= {"mm", "addmm", "bmm"}
