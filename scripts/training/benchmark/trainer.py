"""One engine training one workload, in a process of its own."""

import statistics
import time
from collections import defaultdict

import torch

from .. import WORKLOADS
from . import memory
from .results import EAGER, INDUCTOR, LAYERS, Job, Profile, Turn, WarmUp

DROPOUT_DRAWS = 6
CONTRACTIONS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}


class Trainer:
    def __init__(self, job: Job, engine: str) -> None:
        workload = WORKLOADS[job.workload]
        self.device = torch.device(job.device)
        torch.backends.cudnn.allow_tf32 = False  # float32 for every engine
        torch.manual_seed(0)
        self.model = workload.model(job.size, job.dropout).to(self.device)
        self.batch = [tensor.to(self.device) for tensor in workload.batch(job.size, samples=job.samples)]
        self.optimizer = workload.optimizer(self.model.parameters())
        self.forward, self.update = self.model, self.optimizer.step
        if engine != EAGER:
            backend, options = INDUCTOR, None
            if engine in LAYERS:
                backend, options = "apollo", {"layers": LAYERS[engine], "library": job.library}
            self.forward = torch.compile(self.forward, backend=backend, options=options)
            self.update = torch.compile(self.update, backend=backend, options=options)

    def step(self) -> tuple[float, float]:
        """The loss, and the seconds taken."""
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.forward(*self.batch)
        loss.backward()
        self.update()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return loss.item(), time.perf_counter() - start

    def dropout_noise(self) -> float:
        """The standard deviation of the loss over dropout's masks, which differ between engines."""
        with torch.no_grad():
            losses = [self.model(*self.batch).item() for _ in range(2)]
            if losses[0] != losses[1]:
                losses += [self.model(*self.batch).item() for _ in range(DROPOUT_DRAWS - 2)]
        return statistics.stdev(losses)

    def warm_up(self) -> WarmUp:
        """Two steps, because the first one, which makes the optimizer's state, may have its own graph."""
        first, first_seconds = self.step()
        memory.release_garbage()
        second, second_seconds = self.step()
        torch.compiler.set_stance("fail_on_recompile")
        torch.cuda.empty_cache()
        return WarmUp((first, second), first_seconds + second_seconds)

    def turn(self, seconds: float) -> Turn:
        """As many steps as fill `seconds`, and at least one."""
        self._refill_allocator()
        measurable = memory.reset_peak(self.device)
        times = [self.step()[1]]
        while sum(times) + times[-1] < seconds:
            times.append(self.step()[1])
        peak = memory.peak_bytes(self.device) if measurable else None
        torch.cuda.empty_cache()
        return Turn(statistics.median(times), peak)

    def profile(self) -> Profile:
        # Imported here so that TVM is not part of the other engines' memory.
        from apollo_tvm.torch_backend.timing import timed

        self._refill_allocator()
        with timed() as launches:
            _, step = self.step()
        torch.cuda.empty_cache()
        in_torch: dict[str, float] = defaultdict(float)
        for kernel, seconds in launches:
            if kernel.fallback:
                in_torch[kernel.operators[0].op] += seconds
        ours = [(kernel.form, seconds) for kernel, seconds in launches if not kernel.fallback]
        return Profile(
            step,
            our_contractions=sum(seconds for form, seconds in ours if "contraction" in form),
            torch_contractions=sum(seconds for op, seconds in in_torch.items() if op in CONTRACTIONS),
            our_others=sum(seconds for form, seconds in ours if "contraction" not in form),
            torch_others=sum(seconds for op, seconds in in_torch.items() if op not in CONTRACTIONS),
            launches=len(launches),
            torch_operators=dict(sorted(in_torch.items(), key=lambda item: -item[1])),
        )

    def _refill_allocator(self) -> None:
        """The engines share one GPU, so each gives back its cached blocks between turns."""
        if self.device.type == "cuda":
            self.step()
