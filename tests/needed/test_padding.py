"""Padded tokens are skipped where that is proved to change nothing, and the plan says why if not."""

import pickle
from dataclasses import replace

import numpy as np
import onnx.reference
import pytest
import torch
import tvm
from tvm import relax
from typer.testing import CliRunner

import apollo_tvm
from apollo_tvm.cli import application
from apollo_tvm.errors import InputError
from apollo_tvm.frontend.sources import open_source
from devtools.fuzz.mask_programs import WORDS, Encoder, MaskCase
from relay_passes.needed.runs import SKIPPED
from tests.helpers import assert_close, normal, onnx_text
from tests.interface.exported import through_c

ONE_LAYER = MaskCase(layers=1)


def exported(case):
    return torch.export.export(Encoder(case), next(case.batches()))


def why_not(case):
    (note,) = apollo_tvm.explain(exported(replace(case, shape=(2, 16))), measure=False).plan.skipped
    return note


@pytest.mark.parametrize(
    "case",
    [
        MaskCase("added 10,000", "first", "bias"),
        MaskCase("guarded", "last", window="causal", norms_first=True),
        replace(ONE_LAYER, spelling="infinite", ending="max", window="both real", shape=(3, 70)),
        replace(ONE_LAYER, spelling="filled", ending="all", takes_rows=True, declares=True, shape=(16, 16)),
        replace(ONE_LAYER, spelling="capped", ending="both", extra="gate", window="near", shape=(1, 16)),
    ],
    ids=lambda case: case.spelling,
)
def test_any_mask_gives_what_pytorch_gives(case):
    model = case.compiled()
    assert SKIPPED in model.plan.skipped
    assert case.check(model) is None


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"extra": "convolution"}, "conv1d"),
        ({"ending": "blind mean"}, "combines padded tokens with real ones"),
        ({"ending": "all"}, "say so with skip_padding"),
        ({"spelling": "smoothed"}, "gives padded tokens a weight"),
        ({"spelling": "added 5"}, "leaves padded tokens a weight"),
        ({"spelling": "added 10,000", "extra": "huge"}, "takes only 10000 from scores"),
    ],
    ids=lambda each: "" if isinstance(each, dict) else each,
)
def test_the_plan_names_what_needs_the_padding(changes, reason):
    assert reason in why_not(replace(ONE_LAYER, **changes))


@pytest.mark.parametrize("spelling", ["added 10,000", "guarded"])
def test_the_rows_that_are_left_out_are_never_read(spelling):
    """A padded token's id is not even looked up, unless its sample has no real token."""
    case = replace(ONE_LAYER, spelling=spelling, window="causal", shape=(3, 16))
    model, ids = case.compiled(), torch.arange(48).reshape(3, 16)
    mask = torch.tensor([[1] * 5 + [0] * 11, [0] * 13 + [1] * 3, [1, 0] * 8])
    assert torch.equal(model(ids.where(mask > 0, WORDS), mask), model(ids, mask))
    with pytest.raises(InputError, match="outside its axis"):
        model(ids.where(mask == 0, WORDS), mask)


def test_saved_models_c_and_the_pipeline_skip_too(tmp_path):
    case = replace(ONE_LAYER, ending="all", declares=True, shape=(3, 16))
    case.compiled().save(tmp_path / "model")
    loaded = pickle.loads(pickle.dumps(apollo_tvm.load(tmp_path / "model")))
    assert case.check(loaded) is None and SKIPPED in loaded.plan.skipped
    loaded.export(tmp_path / "export")
    run = through_c(tmp_path / "export")
    assert case.check(lambda *given: torch.from_numpy(run(*(x.numpy() for x in given))[0])) is None
    module = open_source(exported(case), None, None).to_relax()[0]
    built = tvm.compile(module, "llvm", relax_pipeline=apollo_tvm.pipeline(skip_padding="mask"))
    main = relax.VirtualMachine(built, tvm.cpu())["main"]
    assert case.check(lambda *given: torch.from_dlpack(main(*given))) is None


def test_torch_compile_checks_its_weights_in_each_call():
    case, plans = replace(ONE_LAYER, ending="all", declares=True, shape=(3, 16)), []
    module, (ids, mask) = Encoder(case), next(case.batches())
    model = torch.compile(module, backend="apollo", options={"skip_padding": "mask", "on_plan": plans.append})
    assert case.check(model) is None and [SKIPPED in each.skipped for each in plans] == [True]
    module.words.weight[0] = torch.nan  # only padded tokens have this row, but 0 × NaN spoils the others
    ids = ids.clamp(min=1) * mask
    torch.testing.assert_close(
        model(ids, mask), module(ids, mask).where(mask[..., None] > 0, 0), equal_nan=True
    )
    with pytest.raises(Exception, match="skip_padding names 'padding', but the inputs are"):
        torch.compile(lambda *x: module(*x), backend="apollo", options={"skip_padding": "padding"})(ids, mask)


ATTENTION = """
    h = Gather(table, ids)  keys = Transpose<perm = [0, 2, 1]>(h)  scores = MatMul(h, keys)
    hides = Unsqueeze(is_padding, one)  masked = Where(hides, lowest, scores)  weights = Softmax(masked)
    mixed = MatMul(weights, h)  rows = MatMul(mixed, w)  first = Gather<axis = 1>(rows, zero)
"""


@pytest.fixture
def file(tmp_path):
    """Its mask is true at padding, and its pooled result has the shape of the mask."""
    signature = "(int64[2, 8] ids, bool[2, 8] is_padding) => (float[2, 8, 8] rows, float[2, 8] first)"
    model = onnx_text(
        f"{signature} <int64[1] one = {{1}}, int64 zero = {{0}}, float lowest = {{-1e30}}>", ATTENTION
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(n, 8), x) for x, n in (("table", 16), ("w", 8))
    )
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("skip_work", [True, False])
def test_the_graph_says_which_rows_are_padded_and_which_results_have_rows(file, skip_work):
    given = {"ids": np.arange(16).reshape(2, 8), "is_padding": np.arange(8) >= np.array([[3], [6]])}
    rows, first = onnx.reference.ReferenceEvaluator(str(file)).run(None, given)
    model = apollo_tvm.compile(file, skip_padding="is_padding", skip_work=skip_work)
    assert_close(model(**given), [rows * ~given["is_padding"][..., None], first])
    assert (SKIPPED in model.plan.skipped) is skip_work


def test_an_input_that_masks_nothing_is_refused(file):
    with pytest.raises(InputError, match="'ids', which masks nothing"):
        apollo_tvm.compile(file, skip_padding="ids")
    with pytest.raises(InputError, match="names 'mask', but the inputs are ids, is_padding"):
        apollo_tvm.compile(file, skip_padding="mask")


def test_explain_says_what_is_skipped(file):
    printed = CliRunner().invoke(
        application(), ["explain", str(file), "--skip-padding", "is_padding", "--profile"]
    )
    assert SKIPPED in printed.output and "real_rows" in printed.output
