"""The five training workloads of the Apollo paper, in plain PyTorch with synthetic data."""

from . import bert, deepfm, transformer, wide_and_deep, yolo
from .workload import Workload

WORKLOADS: dict[str, Workload] = {
    "bert": bert.WORKLOAD,
    "transformer": transformer.WORKLOAD,
    "wide_and_deep": wide_and_deep.WORKLOAD,
    "deepfm": deepfm.WORKLOAD,
    "yolo": yolo.WORKLOAD,
}
