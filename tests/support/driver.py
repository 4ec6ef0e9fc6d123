"""What a user of the driver would write for themselves."""

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.runtime.driver import check, cu


def capture(stream, work):
    """Through the driver, so that no array library knows of it."""
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL  # JAX may have run here
    check(cu.cuStreamBeginCapture(stream.cuda_stream, mode))
    try:
        work()
    finally:
        ended = cu.cuStreamEndCapture(stream.cuda_stream)
    return check(ended)


class OwnGraph:
    """A CUgraph of the caller's, as the child of the one that is instantiated."""

    def __init__(self, launch):
        self.child = check(cu.cuGraphCreate(0))
        launch.populate_graph(self.child)
        with_child = self._parent()
        self.executable = check(cu.cuGraphInstantiate(with_child, 0))
        check(cu.cuGraphDestroy(with_child))

    def update(self, launch):
        launch.update_graph(int(self.child))
        with_child = self._parent()
        check(cu.cuGraphExecUpdate(self.executable, with_child))
        check(cu.cuGraphDestroy(with_child))

    def launch(self):
        check(cu.cuGraphLaunch(self.executable, 0))

    def destroy(self):
        check(cu.cuGraphExecDestroy(self.executable))
        check(cu.cuGraphDestroy(self.child))

    def _parent(self):
        parent = check(cu.cuGraphCreate(0))
        check(cu.cuGraphAddChildGraphNode(parent, None, 0, self.child))
        return parent


class OurGraph:
    """nk.Graph, with the methods of OwnGraph."""

    def __init__(self, launch):
        self.graph = nk.Graph([launch])

    def update(self, launch):
        self.graph.update([launch])

    def launch(self):
        self.graph.launch()

    def destroy(self):
        del self.graph


def updated(graph, launch, make_graph, is_same_size):
    """A caller's own graph refuses a cluster of another size, so that one is made anew."""
    if isinstance(graph, OwnGraph) and not is_same_size:
        with pytest.raises(nk.SpecError, match="the driver cannot change"):
            graph.update(launch)
    elif graph:
        graph.update(launch)
        return graph
    return make_graph(launch)
