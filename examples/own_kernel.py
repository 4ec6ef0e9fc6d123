"""A kernel of your own, from a Jinja template and a name expression, run on a NumPy array."""

import numpy as np

import nvrtc_kernels as nk

SOURCE = """
template <class T>
__global__ void scale(T* x, T factor, int n) {
  const int i = blockIdx.x * {{ threads }} + threadIdx.x;
  if (i < n) x[i] *= factor;
}
"""

kernel = nk.compile(SOURCE, "scale<float>", values={"threads": 256})
x = np.arange(1000, dtype=np.float32)
launch = nk.bind(kernel, x, np.float32(2), np.int32(x.size), grid=4, block=256)
launch()
assert (x == 2 * np.arange(1000)).all()
print(f"{kernel.name} ran, with {kernel.registers} registers.")
