"""From the graph that both devices share to the job programs that one of them runs."""

from gpt_static.backend import fusion, gloo, native
from gpt_static.backend.device import Device
from gpt_static.backend.graph import Graph, Program
from gpt_static.backend.plan import cut


def load_libraries(device: Device) -> None:
    """Call before building: Paddle refuses to add an op for which no kernel of its type is registered."""
    if device.kind == "cpu":
        native.load_kernels()


def lower(graph: Graph, device: Device) -> dict[str, Program]:
    """Rewrites `graph` in place. No rewrite changes what it means."""
    if device.kind == "cpu":
        fusion.fuse(graph.program)
        gloo.rewrite(graph.program)
    return cut(graph, device.place())
