"""Every module of experts in Transformers equals its eager code, or is refused."""

import copy
from importlib import import_module
from pathlib import Path

import pytest
import torch

import nvrtc_kernels as nk

IMPLEMENTATION = pytest.importorskip("nvrtc_kernels.interop.transformers").IMPLEMENTATION
transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tests.support.tiny_models")

SOURCES = sorted(
    path
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    if "@use_experts_implementation" in path.read_text()
)
SIZES = {"hidden_size": 64, "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4}
SIZES |= {"moe_num_experts": 4, "intermediate_size": 32, "moe_intermediate_size": 32}
SAMPLE = ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"]
KINDS = [
    pytest.param(kind, marks=[] if kind in SAMPLE else [pytest.mark.slow])
    for kind in tiny_models.ARCHITECTURES
    if transformers.models.auto.configuration_auto.model_type_to_module_name(kind)
    in {path.parent.name for path in SOURCES}
]


def is_experts(module):
    return hasattr(module, "is_concatenated")


def modules_in(path):
    """One of each class of experts, from the first of the architecture's configs that makes it."""
    code = import_module(f"transformers.models.{path.parent.name}.{path.stem}")
    types = [x for x in vars(code).values() if isinstance(x, type)]
    configs = [x for x in types if issubclass(x, transformers.PreTrainedConfig)]
    for kind in (x for x in types if hasattr(x, "_apply_gate") and x.__module__ == code.__name__):
        for config_type in sorted(configs, key=lambda x: "Text" not in x.__name__):
            try:
                config = config_type().get_text_config()
                for name, size in SIZES.items():
                    setattr(config, name, size)
                yield kind(config)
                break
            except Exception:
                continue
        else:
            pytest.fail(f"{kind.__name__} cannot be built")


def outputs(module, implementation, dtype, x, experts, weights):
    module = copy.deepcopy(module).to(x.device, dtype)
    module.config._experts_implementation_internal = implementation
    leaves = [each.to(dtype).requires_grad_() for each in (x, weights)]
    y = module(leaves[0], experts, leaves[1])
    return y, *torch.autograd.grad(y, [*leaves, *module.parameters()], x.flip(0).to(y.dtype))


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.parent.name)
def test_a_module_and_its_gradients_are_as_near_to_fp32_as_eager_fp16(path, integers, device):
    """Any clamp takes effect. The first sums are exact, so none is rounded across it."""
    modules = list(modules_in(path))
    assert modules
    for module in modules:
        for each in module.parameters():
            each.data = torch.randint_like(each, -4, 5) / 8
        for name in [name for name in vars(module) if name.endswith("limit")]:
            setattr(module, name, 3.03)
        weights, experts = torch.rand(33, len(module.down_proj), device=device).half().topk(2)
        given = integers(33, 64), experts, weights
        runs = ("eager", torch.float32), ("eager", torch.float16), (IMPLEMENTATION, torch.float16)
        for exact, eager, ours in zip(*(outputs(module, *x, *given) for x in runs), strict=True):
            assert (ours - exact).norm() <= 3 * (eager - exact).norm() + 2**-10 * exact.norm()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_as_near_to_fp32_as_with_eager_experts(kind, device):
    try:
        exact_model = tiny_models.eager_model(kind, device)
        eager_model = tiny_models.loaded_like(exact_model, "eager", torch.float16)
        exact, eager = (tiny_models.run(x, "whole", False) for x in (exact_model, eager_model))
    except (tiny_models.Unbuildable, RuntimeError) as reason:
        (pytest.fail if kind in SAMPLE else pytest.skip)(str(reason))
    model = tiny_models.loaded_like(exact_model, "eager", torch.float16, IMPLEMENTATION)
    if not any(map(is_experts, model.modules())):
        (pytest.fail if kind in SAMPLE else pytest.skip)("At this size it has no experts.")
    ours = tiny_models.run(model, "whole", False)
    assert (ours - exact).norm() <= 3 * (eager - exact).norm() + 2**-10 * exact.norm()


@pytest.fixture
def gpt_oss(device):
    config = next(tiny_models.configs("gpt_oss"))
    return tiny_models.build(config, "eager", torch.float16).to(device)


def test_it_compiles_whole_and_follows_a_changed_limit(gpt_oss, normal):
    gpt_oss.set_experts_implementation(IMPLEMENTATION)
    mlp, x = gpt_oss.model.layers[0].mlp, 100 * normal(2, 5, 64, dtype=torch.float16)
    compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True)
    before = compiled(x)[0]
    assert torch.equal(before, mlp(x)[0])
    mlp.experts.limit = 0.5
    after = mlp(x)[0]
    assert not torch.equal(before, after)
    assert torch.equal(compiled(x)[0], after)
    gpt_oss.set_experts_implementation("eager")
    torch.testing.assert_close(after, mlp(x)[0], rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("name", ["prelu", "leaky_relu"])
def test_an_activation_that_no_epilogue_can_state_is_refused_as_the_model_loads(name):
    config = next(tiny_models.configs("mixtral"))
    config.hidden_act = name
    with pytest.raises(nk.UnsupportedError, match="MixtralExperts has an activation that no"):
        tiny_models.build(config, "eager", torch.float16, IMPLEMENTATION)
