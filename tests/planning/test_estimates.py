import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt_static.backend.device import Device
from gpt_static.backend.fusion.head import MOST_ROWS
from gpt_static.config.layout import Layout, choose_layout, divisors
from gpt_static.config.train import BatchOptions, DeviceOptions, OptimizerOptions, ParallelOptions, train_config
from gpt_static.interchange.origin import open_model
from gpt_static.model.families.gpt import GPT
from gpt_static.optim.adamw import AdamW
from gpt_static.optim.optimizer import Optimizer
from gpt_static.parallel.strategy import make_strategy
from gpt_static.parallel.topology import Topology
from gpt_static.planning.activations import FUSED_HEAD_ROWS
from gpt_static.planning.cost import step_cost
from gpt_static.planning.memory import least_memory, peak_memory, stage_memory
from gpt_static.planning.search import choices
from gpt_static.planning.workload import Choice, Workload
from gpt_static.program.placement import Placement

# Every bucket is a multiple of the alignment, so that nothing is padded but the vocabulary.
MODEL = GPT(1001, 256, 5, 4, 1024, 64).build()
ADAMW = AdamW(OptimizerOptions())
PRECISIONS = [DeviceOptions(), DeviceOptions(use_amp=True), DeviceOptions(use_amp=True, amp_level="O2")]


class Uneven(Optimizer):
    def state(self, parameter):
        return ("a",) if parameter.hidden_matrix else ("a", "b", "c") * parameter.decays

    def update(self, shard):
        raise AssertionError("Planning builds no program")


@pytest.mark.parametrize("optimizer", [ADAMW, Uneven(OptimizerOptions())])
@pytest.mark.parametrize("hardware", PRECISIONS)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("pp", "mp"), [(1, 1), (3, 2)])
def test_state_is_what_the_buckets_allocate(optimizer, hardware, stage, pp, mp):
    layout = Layout(1, 2 if stage else 1, pp, mp, 1, 2)
    strategy = make_strategy(layout, ParallelOptions(sharding_stage=stage or 1), hardware, Device("cpu"))
    workload = Workload(MODEL, optimizer, 64, False, hardware)
    for rank in range(layout.workers):
        worker = Placement(MODEL, optimizer, 64, strategy, Topology(layout).rings(rank), Device("cpu"))
        buffers = [buffer for bucket in worker.buckets for buffer in bucket.buffers()]
        allocated = sum(math.prod(each.shape) * (4 if each.dtype == "float32" else 2) for each in buffers)
        own = workload.stages(layout)[worker.rings.stage]
        assert stage_memory(workload, Choice(layout, stage), own).state == allocated


@pytest.mark.parametrize("hardware", PRECISIONS)
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_kernel_choices_match_the_backend(hardware, kind):
    dtype = "bfloat16" if hardware.use_amp else "float32"
    assert Workload(MODEL, ADAMW, 64, kind == "gpu", hardware).flash == Device(kind).has_flash_attention(dtype, 64)
    assert FUSED_HEAD_ROWS == MOST_ROWS


@pytest.mark.parametrize("pp", [1, 2])
def test_more_micro_batches_need_no_more_memory(pp):
    workload = Workload(MODEL, ADAMW, 64, False, DeviceOptions())
    few, many = (peak_memory(workload, Choice(Layout(pp=pp, micro_batches=count))) for count in (8, 4096))
    assert many == few


def test_traffic_and_bubble():
    workload = Workload(open_model("gpt2-en").config.build(), ADAMW, 1024, True, DeviceOptions())
    assert step_cost(workload, Choice(Layout())).traffic == 0
    assert step_cost(workload, Choice(Layout(dp=4))).traffic == 1.5 * 4 * 124_439_808
    assert step_cost(workload, Choice(Layout(pp=4, micro_batches=9))).bubble == 0.25


@given(st.integers(1, 8), st.integers(1, 12), st.booleans(), st.sampled_from(PRECISIONS))
def test_choices_are_valid_and_their_bounds_are_below_their_estimates(devices, batch, gpu, hardware):
    workload = Workload(MODEL, ADAMW, 64, gpu, hardware)
    for choice in choices(workload, devices, BatchOptions("auto", batch)):
        config = train_config({"model_name_or_path": "m", "dry_run": True, **choice.flags()})
        assert choose_layout(MODEL.config, 64, config.parallel, config.batch, devices) == choice.layout
        peak = peak_memory(workload, choice)
        assert peak.total == max(stage_memory(workload, choice, each).total for each in workload.stages(choice.layout))
        assert least_memory(workload, choice, 1) < peak.total - peak.runtime


@given(st.integers(1, 2000))
def test_divisors(number):
    assert divisors(number) == [each for each in range(1, number + 1) if number % each == 0]
