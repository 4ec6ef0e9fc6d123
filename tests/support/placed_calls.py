"""A call of any operator, which the interpreter or a GPU runs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nvrtc_kernels.core.options import Call
from nvrtc_kernels.plans.dispatch import Dispatcher
from nvrtc_kernels.plans.validation import checked_results
from tests.support.cards import usual_card
from tests.support.interpreter import Interpreter
from tests.support.mirrors import Mirror


@dataclass
class PlacedCall:
    """Its call's arrays are each a Placed. The results must equal `expected`."""

    spec_type: type
    call: Call
    expected: dict[str, Any]

    def interpret(self, card, config=None):
        tensors = {name: x.tensor(name) for name, x in self.call.arrays.items()}
        spec = next(self.spec_type._implied(tensors, self.call.options))
        checked_results(spec, tensors, self.call.options)
        program = spec._lower(tensors, self.call.options, card, config)
        Interpreter(program, self.call.arrays, self.call.scalars).run()
        assert set(program.variants) <= set(spec._variants(usual_card(card), config))
        self.assert_done()

    def run(self, device, config=None):
        mirrors = {name: Mirror(x, device) for name, x in self.call.arrays.items()}
        call = self.call._replace(arrays={name: x.array for name, x in mirrors.items()})
        Dispatcher(self.spec_type).call(call, config, None)
        for name in self.expected:
            mirrors[name].copy_back()
        self.assert_done()

    def assert_done(self):
        for name, expected in self.expected.items():
            got = self.call.arrays[name]
            self.assert_matches(name, got.view, expected)
            assert got.untouched_outside_view()

    def assert_matches(self, name, got, expected):
        np.testing.assert_array_equal(got.astype(np.float64), expected.astype(np.float64), name)
