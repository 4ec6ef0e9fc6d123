"""A spec and a config, ready to be called."""

from typing import Any

from nvrtc_kernels.core.spec import Spec, require_spec
from nvrtc_kernels.plans.dispatch import Dispatcher
from nvrtc_kernels.plans.launch import Launch


class Plan:
    """Called with the operands, scalars, `out` and `stream` of its operator's function.

    It builds each kernel when a call first needs it, and refuses a call outside its spec.
    """

    def __init__(self, spec: Spec, config: Any = None) -> None:
        require_spec(spec)
        spec._check_config(config)
        self._spec = spec
        self._config = config
        self._dispatcher = Dispatcher(spec)

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def config(self) -> Any:
        return self._config

    def __repr__(self) -> str:
        return f"Plan({self._spec!r}, config={self._config!r})"

    def __call__(self, *operands: Any, stream: Any = None, **arguments: Any) -> Any:
        return self._dispatcher.call(self._spec._call(*operands, **arguments), self._config, stream)

    def bind(self, *operands: Any, workspace: Any = None, **arguments: Any) -> Launch:
        """Checks a call and allocates any result that `out` does not give, without running it.

        `workspace` is a device array to use as scratch memory, in place of ours.
        """
        call = self._spec._call(*operands, **arguments)
        return self._dispatcher.bind(call, self._config, workspace=workspace)
