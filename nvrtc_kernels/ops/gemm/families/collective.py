"""The `collective` family: GEMMs that CUTLASS's CollectiveBuilder makes."""

from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any

from nvrtc_kernels.core.dtypes import BF16, FP8, FP16, FP32
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.kernel import MOST_BLOCKS, Variant
from nvrtc_kernels.core.params import FLOAT, INT, LONG, TENSOR_MAP, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, KernelStep, Program, Scalar, TensorMap
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.ops.arch.sm90 import BARRIER_BYTES, MMA_ROWS, WARPGROUP_THREADS
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.kernel import GemmKernel, Views, require_known_cluster
from nvrtc_kernels.ops.gemm.paths import Operands, Scaling
from nvrtc_kernels.ops.gemm.shapes import Groups

_SCHEDULE_TYPES = {
    "auto": "collective::KernelScheduleAuto",
    "tma": "KernelTma",
    "warp_specialized": "KernelTmaWarpSpecialized",
    "pingpong": "KernelTmaWarpSpecializedPingpong",
    "cooperative": "KernelTmaWarpSpecializedCooperative",
}
_WARPGROUPS = {"tma": 1, "warp_specialized": 2, "pingpong": 3, "cooperative": 3}
_MOST_ACCUMULATORS = 128  # for each thread; CUTLASS spills past this
_RESULT_BOX_COLUMNS = 32
_RESULT_STAGES = 4
_BARRIERS_BYTES = 1024  # beside the stages' own, with the padding round them
_BUILD_BYTES, _TMA_EPILOGUE_BUILD_BYTES = 2000 * 2**20, 3600 * 2**20

_ONE_SCALE = "The collective family takes one scale for each operand. Use the default family."

_PARAMS = declare_params(
    **dict.fromkeys("abcd", TENSOR_MAP),
    c_data=pointer_to("const void"),
    d_data=pointer_to("void"),
    c_strides=LONG.array(2),
    d_strides=LONG.array(2),
    **dict.fromkeys(("a_scale", "b_scale"), pointer_to("const float")),
    alpha=FLOAT,
    beta=FLOAT,
    **dict.fromkeys(("m", "n", "k", "batch", "swizzle"), INT),
)


@dataclass(frozen=True)
class CollectiveGemm(GemmKernel):
    schedule: str
    epilogue_schedule: str

    family, only_on, priority = "collective", HOPPER, -1
    batch_axes = 1
    has_split_k = has_groups = tests_alpha = False
    params_bytes = 1536  # of shared memory, for CUTLASS's Params

    @classmethod
    def kernels(cls, operands: Operands, config: GemmConfig, target: Target) -> list[Any]:
        return [_configure(operands, config)]

    @classmethod
    def tuning_extras(cls, spec: GemmFields, operands: Operands) -> list["CollectiveGemm"]:
        one_scale_each = spec._converts_to or {spec.scale_a, spec.scale_b} <= {None, "tensor"}
        if (
            operands.is_skinny
            or operands.converts
            or not (one_scale_each and spec._may_split and _takes(operands))
        ):
            return []
        return [_configure(operands, GemmConfig(schedule=x)) for x in ("cooperative", "pingpong")]

    @property
    def writes_any_view(self) -> bool:
        return False

    @property
    def config(self) -> GemmConfig:
        fields = ("tile", "stages", "cluster", "schedule", "epilogue_schedule")
        return GemmConfig(family=self.family, **{name: getattr(self, name) for name in fields})

    @property
    def variant(self) -> Variant:
        return _variant(self)

    @property
    def schedule_type(self) -> str:
        suffix = "FP8FastAccum" if self.fast and self.schedule != "tma" else ""
        return _SCHEDULE_TYPES[self.schedule] + suffix

    @property
    def fast(self) -> bool:
        """What the builder makes of "auto" always promotes its accumulators."""
        return self.operands.fast and self.schedule != "auto"

    @property
    def epilogue_type(self) -> str:
        if self.epilogue_schedule == "tma":
            return "TmaWarpSpecialized" + "Cooperative" * (self.schedule == "cooperative")
        automatic = self.epilogue_schedule == "auto"
        return "collective::EpilogueScheduleAuto" if automatic else "NoSmemWarpSpecialized"

    @property
    def actual_schedule(self) -> str:
        """What the builder makes of "auto"."""
        automatic = "pingpong" if self.tile[0] == MMA_ROWS else "cooperative"
        return automatic if self.schedule == "auto" else self.schedule

    @property
    def persistent(self) -> bool:
        return self.actual_schedule in ("pingpong", "cooperative")

    @property
    def mma_rows(self) -> int:
        """Cooperative warpgroups share a tile. Otherwise one takes the whole of it."""
        return MMA_ROWS * (2 if self.actual_schedule == "cooperative" else 1)

    @property
    def box_a(self) -> tuple[int, int]:
        rows = self.tile[0 if self.operands.a_is_k_major else 2]
        return rows // self.cluster[1], self.operands.step_depth

    @property
    def box_b(self) -> tuple[int, int]:
        rows = self.tile[1 if self.operands.b_is_k_major else 2]
        return rows // self.cluster[0], self.operands.step_depth

    @property
    def box_d(self) -> tuple[int, int] | None:
        return (self.mma_rows, _RESULT_BOX_COLUMNS) if self.epilogue_schedule == "tma" else None

    @property
    def stage_bytes(self) -> int:
        return self.operand_tile_bytes + 2 * BARRIER_BYTES

    @property
    def other_bytes(self) -> int:
        """A bound on the shared memory that is not the stages'."""
        result = _RESULT_STAGES * prod(self.box_d or (0,)) * self.operands.out_dtype.size
        return result + self.params_bytes + _BARRIERS_BYTES

    def add_steps(self, program: Program, views: Views, splits: int, target: Target) -> None:
        [(a, a_scales)], [(b, b_scales)], c, [d], *_ = views
        scales = [each.view if each else None for each in (a_scales, b_scales)]
        for scale in filter(None, scales):
            if any(scale.strides):
                raise UnsupportedError(f"{scale.buffer} holds many scales. {_ONE_SCALE}")
        batch, m, n = d.shape
        rows, columns = self.tile_grid(m, n)
        if self.persistent:
            clusters = min(batch * rows * columns, self.resident_clusters(target))
            grid = self.cluster[0], clusters * self.cluster[1], 1
        else:
            grid = rows * self.cluster[0], columns * self.cluster[1], batch
        if any(size > most for size, most in zip(grid, MOST_BLOCKS, strict=True)):
            raise UnsupportedError(
                f"schedule is {self.schedule!r}, which would need a grid of {grid}, past the limit "
                f"of {MOST_BLOCKS}. Use a persistent one: 'pingpong' or 'cooperative'."
            )
        source = c or d  # its descriptor is fetched even when it is not read
        arguments: dict[str, Argument] = {
            "a": TensorMap(a, self.box_a),
            "b": TensorMap(b, self.box_b),
            "c": self.box_d and TensorMap(source, self.box_d),
            "d": self.box_d and TensorMap(d, self.box_d),
            "c_data": source,
            "d_data": d,
            "c_strides": source.strides[:2],
            "d_strides": d.strides[:2],
            "a_scale": scales[0],
            "b_scale": scales[1],
            "alpha": Scalar("alpha", default=1),
            "beta": Scalar("beta", default=1) if c else 0.0,
            "m": m,
            "n": n,
            "k": a.shape[-1 if self.operands.a_is_k_major else -2],
            "batch": batch,
            # CUTLASS pads its grid of clusters to a multiple of this, and computes the padding.
            "swizzle": next(size for size in (8, 4, 2, 1) if rows % size == columns % size == 0),
        }
        program.steps.append(KernelStep(self.variant, grid, arguments))


FAMILY = CollectiveGemm


def _takes(operands: Operands) -> bool:
    dtypes = operands.dtype_a in (FP16, BF16, *FP8) and operands.out_dtype in (FP16, BF16, FP32)
    return dtypes and operands.epilogue.is_plain and operands.groups is Groups.NONE


def _configure(operands: Operands, config: GemmConfig) -> CollectiveGemm:
    """Refuses what CUTLASS would, without the wait for its compile."""
    schedule, epilogue = config.schedule, config.epilogue_schedule
    if schedule is None:
        tall = (config.tile or (128,))[0] > MMA_ROWS
        explicit = "cooperative" if tall else "pingpong"
        schedule = "auto" if epilogue in (None, "auto") else explicit
    epilogue = epilogue or {"auto": "auto", "tma": "no_smem"}.get(schedule, "tma")
    if not _takes(operands):
        raise UnsupportedError(
            "The collective family takes 16-bit or FP8 operands and a 16-bit or fp32 result, with "
            "no epilogue or groups. Use the default family."
        )
    if operands.scaling is Scaling.EACH_STEP or operands.column_group == 1:
        raise UnsupportedError(f"The operands have scales for their blocks or lines. {_ONE_SCALE}")
    if schedule == "tma" and operands.promotes:
        raise UnsupportedError(
            "schedule is 'tma', which has only the fast FP8 sum. Use another, or precision='fast'."
        )
    cluster = config.cluster or (2, 1)
    require_known_cluster(cluster)
    depth = operands.step_depth
    tile = config.tile or (128, 128, depth)
    kernel = CollectiveGemm(operands, tile, cluster, config.stages, schedule, epilogue)
    sets = 2 if operands.is_fp8 and not kernel.fast else 1  # promotion takes a second
    area = 2 * _MOST_ACCUMULATORS * kernel.mma_rows // sets
    if config.tile is None and schedule != "auto":
        height = min(128, area // 128)
        kernel = replace(kernel, tile=(height, area // height, depth))

    tile, depths = kernel.tile, sorted({depth, 128})
    widths = [n for n in (64, 128, 192, 256) if tile[0] * n <= area]
    heights = [m for m in (64, 128, 256) if m % kernel.mma_rows == 0]
    if tile[0] not in heights or tile[1] not in widths or tile[2] not in depths:
        raise SpecError(
            f"tile is {tile}, which schedule {schedule!r} does not take. Use M in {heights}, K in "
            f"{depths}, and N in multiples of 64 up to 256, with M * N at most {area:,}."
        )
    most = (HOPPER.shared_bytes - kernel.other_bytes) // kernel.stage_bytes
    if (stages := config.stages or 2) > most:
        remedy = f"Use at most {most}." if most >= 2 else "Use a smaller tile."
        raise SpecError(f"Shared memory cannot hold {stages} stages of {tile}. {remedy}")
    return kernel


@cache
def _variant(kernel: CollectiveGemm) -> Variant:
    fitted = kernel.stages and kernel.stages * kernel.stage_bytes + kernel.other_bytes
    schedules = f"{kernel.schedule}_{kernel.epilogue_schedule}"
    return Variant(
        name=f"nk_gemm_collective_{kernel.label}_s{kernel.stages or 'auto'}_{schedules}",
        template="gemm/collective.cu.jinja",
        traits=kernel,
        params=_PARAMS,
        threads=_WARPGROUPS[kernel.actual_schedule] * WARPGROUP_THREADS,
        shared_bytes=fitted or HOPPER.shared_bytes,
        cluster=(kernel.cluster[0], kernel.cluster[1], 1),
        build_seconds=45 if kernel.box_d else 20,
        family=kernel.family,
        precision="fast" if kernel.fast else "accurate",
        build_bytes=_TMA_EPILOGUE_BUILD_BYTES if kernel.box_d else _BUILD_BYTES,
    )
