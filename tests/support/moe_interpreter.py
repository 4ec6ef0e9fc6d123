"""The interpreter's kernels for a mixture of experts."""

import numpy as np

from tests.support.views import cast


class MoeKernels:
    def moe_kernels(self):
        return {
            "moe/sort_choices.cu.jinja": self.sort_choices,
            "moe/move_rows.cu.jinja": self.move_rows,
            "copy/sum.cu.jinja": self.sum,
        }

    def vector(self, tensor, size):
        return self.view(tensor, (size,), (1,))

    def rows_at(self, tensor, stride, indices, columns):
        count = indices.max(initial=-1) + 1
        rows = self.view(tensor, (count, columns), (stride, 1))
        found = np.zeros((*indices.shape, columns), rows.dtype)
        found[indices >= 0] = rows[indices[indices >= 0]]
        return found

    def gathered(self, tensor, byte_stride, p):
        assert self.buffers[tensor.buffer][1] % 16 == byte_stride % 16 == 0
        assert 0 <= byte_stride < 2**32
        indices = self.vector(p["row_indices"], p["rows"])
        rows = self.rows_at(tensor, byte_stride // tensor.dtype.size, indices, p["depth"])
        return np.broadcast_to(rows, (*self.batch_of(p), *rows.shape))

    def sort_choices(self, most_experts, ids, weights, choices, top, experts, **p):
        assert experts <= most_experts
        assert (p["id_bits"], p["weight_bits"]) == (ids.dtype.bits, weights.dtype.bits)
        if p["only_counts"]:
            return
        shape = choices // max(top, 1), top
        ids = self.view(ids, shape, p["id_strides"]).ravel()
        weights = self.view(weights, shape, p["weight_strides"]).ravel()
        is_chosen = (ids >= 0) & (ids < experts)
        order = np.argsort(np.where(is_chosen, ids, experts), kind="stable")
        counts = np.bincount(ids[is_chosen], minlength=experts)
        self.vector(p["offsets"], experts)[:] = counts.cumsum()
        self.vector(p["row_of_choice"], choices)[:] = np.where(is_chosen, np.argsort(order), -1)
        self.vector(p["token_of_row"], choices)[:] = np.where(
            is_chosen[order], order // max(top, 1), -1
        )
        self.vector(p["weight_of_row"], choices)[:] = np.where(is_chosen, weights, 0)[order]

    def move_rows(self, traits, to, rows, weights, tokens, columns, top, **p):
        assert traits.width * p["vectors"] << p["team_log2"] >= columns
        for tensor, stride in ((p["from"], p["from_stride"]), (to, p["to_stride"])):
            if traits.width > 1 and tensor.size:
                assert self.buffers[tensor.buffer][1] % 16 == 0
                assert stride % traits.width == 0 or tensor.shape[0] == 1
                assert columns % traits.width == 0 or tensor.buffer in self.program.scratch
        rows = self.vector(rows, tokens * top).reshape(tokens, top)
        if traits.function == "dispatch":
            source = self.view(p["from"], (tokens, columns), (p["from_stride"], 1))
            result = self.view(to, (rows.size, columns), (p["to_stride"], 1))
            result[rows[rows >= 0]] = source[np.nonzero(rows >= 0)[0]]
            return
        found = self.rows_at(p["from"], p["from_stride"], rows, columns).astype(np.float64)
        if weights is not None:
            found *= self.rows_at(weights, 1, rows, 1)
        result = self.view(to, (tokens, columns), (p["to_stride"], 1))
        result[...] = cast(found.sum(1), result.dtype)

    def sum(self, dtype, source, destination, shape, **p):
        strides = (*p["source_strides"], *p["summed_strides"])
        terms = self.view(source, (*shape, *p["summed_shape"]), strides)
        result = self.view(destination, shape, p["destination_strides"])
        result[...] = cast(terms.astype(np.float64).sum((-2, -1)), result.dtype)
