"""Compile CUDA code for an H100 that is not there, and count the bytes that its kernels would move.

The model runs on the `meta` device. Each graph that reaches Inductor is relabelled as CUDA, lowered and compiled,
and then runs on `meta` again. It needs a CUDA build of PyTorch, with Triton, and no driver.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch._inductor import config as inductor
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx, record_original_output_strides
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

_CUDA = torch.device("cuda", 0)
_H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
)
_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0, get_current_stream=lambda _: 0
)


@contextmanager
def as_h100() -> Iterator[list[Any]]:
    """Triton compiles what it is asked to launch, and the list gets each such kernel."""
    launch, compiled = triton.JITFunction.run, list[Any]()

    def compile_alone(kernel: Any, *arguments: Any, **options: Any) -> None:
        compiled.append(launch(kernel, *arguments, **options | {"warmup": True}))

    replaced = {
        "triton.JITFunction.run": compile_alone,
        "torch.cuda.get_device_properties": lambda *_: _H100,
        "torch.cuda.current_device": lambda: 0,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": staticmethod(lambda *_: _H100),
        "torch._inductor.scheduler.has_triton": lambda: True,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": lambda: None,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(triton.runtime.driver, "_active", _DRIVER))
        for name, value in replaced.items():
            stack.enter_context(patch(name, value))
        yield compiled


def own_kernels(hidden: int, width: int) -> list[Any]:
    """Nexa's kernels for experts of these sizes in bf16, compiled."""
    from nexa_ds.model.fused_experts import fused_experts

    shapes = (1, hidden), (1, 1), (1, width, hidden), (1, hidden, width), (1, width, hidden)
    x, *rest = (torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    with as_h100() as compiled:
        fused_experts(x, torch.zeros(1, 1, dtype=torch.long), *rest).sum().backward()
    return list(dict.fromkeys(compiled))


class Traffic(TorchDispatchMode):
    """Within it, `moved` counts bytes by kernel: Inductor's own count if compiled, or else operands and results."""

    def __init__(self) -> None:
        super().__init__()
        self.moved, self.compiled = Counter[str](), 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = kwargs["out"] if "out" in (kwargs or {}) else operator(*args, **kwargs or {})
        name, read, written = operator.__name__.split(".")[0], tree_leaves(args), tree_leaves(result)
        if operator.is_view or re.search("empty|_unsafe_view", name):
            return result
        if name in ("index", "index_select", "embedding"):  # only what is picked is read
            read = written
        elif name == "index_put_":
            read = written = [args[2]]
        elif re.search("zeros|ones|full|copy_$", name):
            read = read[1:]
        tensors = (one for one in (*read, *written) if isinstance(one, torch.Tensor) and one.is_meta)
        self.moved[name] += sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in tensors)
        return result

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """`torch.compile` lowers for the H100, with every shape fixed."""
        compile, backend = torch.compile, partial(compile_fx, inner_compile=self._lowered)  # type: ignore[arg-type]
        with (
            as_h100(),
            patch("torch.compile", lambda function, **_: compile(function, backend=backend, dynamic=False)),
            patch("torch._dynamo.maybe_mark_dynamic"),
            torch.compiler.config.patch(force_disable_caches=True),  # type: ignore[attr-defined]
            inductor.patch(joint_graph_constant_folding=False),  # which would drop all that ends on `meta`
        ):
            yield

    def _lowered(self, graph: Any, inputs: list[Any], **_: Any) -> Callable[[list[Any]], Any]:
        with _disable_current_modes(), torch._guards.tracing(None):
            moved, code = _lower(graph, inputs)
            for source in re.findall(r"(?s)async_compile\.triton\('\w+', '''(.*?)'''", code):
                kernel = getattr(PyCodeCache.load(source), re.findall(r"def (triton_\w+)", source)[0])
                kernel._precompile_config(kernel.configs[0])
                self.compiled += 1

        def run(arguments: list[Any]) -> Any:
            self.moved += moved
            with _disable_current_modes():
                return graph(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run


def _lower(on_meta: Any, inputs: list[Any]) -> tuple[Counter[str], str]:
    """The bytes of each kernel of a graph, by the operators in it, and the code that Inductor writes."""
    graph, mode = torch.fx.GraphModule(on_meta, deepcopy(on_meta.graph)), FakeTensorMode(shape_env=ShapeEnv())
    for node in graph.graph.nodes:
        node.args, node.kwargs = tree_map_only(torch.device, lambda _: _CUDA, (node.args, dict(node.kwargs)))
    with mode, V.set_fake_mode(mode), torch.no_grad():
        inputs = [torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device=_CUDA) for one in inputs]
        view_to_reshape(graph)
        FakeTensorProp(graph, mode).propagate_dont_convert_inputs(*inputs)
        record_original_output_strides(graph)
        post_grad_passes(graph, is_inference=False)
        lowering = GraphLowering(graph, inputs, mode.shape_env)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]), DebugContext():
            lowering.run(*inputs)
            code, moved = lowering.codegen()[0].value, Counter[str]()
            for node, words in lowering.count_bytes()[1]:
                moved[_name_of(node)] += 4 * words
    return moved, code


def _name_of(node: Any) -> str:
    if node.is_extern():
        return re.sub(r"\.(default|\w*out)$", "", str(node.node.op_overload or node.node.python_kernel_name)).split(
            "."
        )[-1]
    origins = (one for part in node.get_nodes() for one in part.node.origins if "original_aten" in one.meta)
    names = {one.meta["original_aten"].__name__.split(".")[0] for one in origins if not one.target.is_view}
    return "fused: " + " ".join(sorted(names))
