"""`torch.compile(model, backend="nvrtc_kernels")`: Inductor, with our products and attention.

Attention is replaced before the gradients are traced, so that our own rule gives them. Products are
replaced after the graph is split, when it is known what the backward pass saves.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule

from nvrtc_kernels.interop.torch.backend import attention, stand_ins
from nvrtc_kernels.interop.torch.backend.passes import FinalPass, JointPass, source_digest


class Backend:
    __name__ = "nvrtc_kernels"

    def __call__(
        self,
        graph: GraphModule,
        examples: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        """`mode` and `options` are Inductor's."""
        given = {name.replace("-", "_"): x for name, x in (options or {}).items()}
        settings = list_mode_options(mode or "default") | given

        def setting(name: str) -> Any:
            return settings.get(name, getattr(config, name))

        left = attention.replace_attention(graph)
        cacheable = dict.fromkeys(stand_ins.NAMES, source_digest().hex())
        ours = {
            "joint_custom_post_pass": JointPass(setting("joint_custom_post_pass")),
            "post_grad_custom_post_pass": FinalPass(setting("post_grad_custom_post_pass"), left),
            "unsafe_marked_cacheable_functions": (
                setting("unsafe_marked_cacheable_functions") | cacheable
            ),
        }
        return compile_fx(graph, examples, config_patches=settings | ours)

    def reset(self) -> None:
        """For `torch.compiler.reset`, which must free the CUDA graphs of "reduce-overhead"."""
        if torch.cuda.is_initialized():
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


backend = Backend()
