"""Every architecture in Transformers equals its eager attention, or is refused."""

import warnings

import pytest
import torch

import nvrtc_kernels as nk

IMPLEMENTATION = pytest.importorskip("nvrtc_kernels.interop.transformers").IMPLEMENTATION
tiny_models = pytest.importorskip("tests.support.tiny_models")

# One or more for each way in which a model treats its mask. These always run, and never skip.
SAMPLE = """llama gemma2 gpt_oss deepseek_v3 gpt2 bert modernbert t5 bart clip vit whisper mamba
    bloom codegen xglm gpt_neox_japanese mpnet roformer convbert falcon gptj mpt gpt_neo git
    doge umt5 moshi splinter recurrent_gemma deepseek_v32"""
# They choose keys in a way that only eager attention, or a kernel of their own, knows of.
REFUSED = {"axk2", "deepseek_v32", "glm_moe_dsa", "hy_v4"}

RUNS = [("whole", False), ("left", False), ("right", False), ("whole", True), ("left", True)]
KINDS = [
    pytest.param(kind, marks=[] if kind in SAMPLE.split() else [pytest.mark.slow])
    for kind in tiny_models.ARCHITECTURES
]


def in_eager(model, *run):
    """None if Transformers itself cannot run it so."""
    try:
        result = tiny_models.run(model, *run)
    except Exception:
        return None
    return result if result.isfinite().all() else None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_as_near_to_fp32_as_eager_attention_in_fp16(kind, device):
    try:
        exact_model = tiny_models.eager_model(kind, device)
    except tiny_models.Unbuildable as reason:
        (pytest.fail if kind in SAMPLE.split() else pytest.skip)(str(reason))
    eager_model, model = (
        tiny_models.loaded_like(exact_model, name, torch.float16)
        for name in ("eager", IMPLEMENTATION)
    )
    compared = 0
    for run in RUNS:
        exact, eager = in_eager(exact_model, *run), in_eager(eager_model, *run)
        if exact is None or eager is None:
            continue
        compared += 1
        if kind in REFUSED:
            with pytest.raises(nk.UnsupportedError, match="is given indices"):
                tiny_models.run(model, *run)
            continue
        ours = tiny_models.run(model, *run)
        allowed = 3 * (eager - exact).norm() + 2**-10 * exact.norm()
        assert (ours - exact).norm() <= allowed, run
    if not compared:
        (pytest.fail if kind in SAMPLE.split() else pytest.skip)("It does not run in fp16.")


@pytest.mark.parametrize(("kind", "warns"), [("bloom", True), ("git", True), ("llama", False)])
def test_a_model_that_keeps_its_own_attention_says_so(kind, warns):
    with warnings.catch_warnings(record=True, action="always") as seen:
        tiny_models.build(next(tiny_models.configs(kind)), IMPLEMENTATION)
    assert any("their own eager code" in str(each.message) for each in seen) == warns
