"""What the planner makes of table entries at sizes that only a GPU can run."""

import torch
import torch.nn.functional as F

from tests.backend.support import as_graph
from tests.emulator.launch import lower_once
from tests.support import by_rule
from tilesched.autotune.backend.aten.table import Switches
from tilesched.autotune.backend.capture import capture
from tilesched.autotune.backend.ordering import program_of


def operations(function, *inputs):
    """Those of both passes, as scheduled."""
    module, programs = as_graph(lambda *given: [function(*given)], len(inputs)), []
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        capture(module, inputs, lambda graph: programs.append(program_of(graph, Switches.now(), {})))
    assert not any(x.fallbacks for x in programs)
    lowered = [lower_once(by_rule(launch.operator, target="sm_90a"))[0] for x in programs for launch in x.launches]
    return [op for program in lowered for op in program.operations.values()]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_a_scatter_to_computed_places_is_linear_in_its_terms():
    found = operations(lambda x: x.unfold(1, 400, 160) * 2, empty(16, 48000).requires_grad_())
    assert any(op.store for op in found) and not any(op.combiner for op in found)


def test_the_gradient_of_upsampling_by_a_whole_factor_is_no_scatter():
    found = operations(lambda x: F.interpolate(x, scale_factor=2), empty(16, 128, 64, 64).requires_grad_())
    assert not any(op.store for op in found)


def test_a_scaled_matmul_quantizes_in_a_kernel_and_uses_the_tensor_cores():
    def function(x, w, x_scale, w_scale):
        quantized = (x / x_scale).clamp(-448, 448).to(w.dtype)
        return torch._scaled_mm(quantized, w.t(), x_scale, w_scale, out_dtype=x.dtype)

    scales = empty(512, 1, dtype=torch.float32), empty(1, 512, dtype=torch.float32)
    found = operations(function, empty(512, 512), empty(512, 512, dtype=torch.float8_e4m3fn), *scales)
    assert "wgmma f8" in {op.instruction for op in found}
