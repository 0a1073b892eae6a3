"""The time of the projections and of history mixing."""

from . import common
from .common import BACKENDS, Passes, Timed, normal


class Rows(Passes):
    param_names = ("projection",)
    params = (["project_simplex", "project_identity_preserving"],)

    def make(self, name):
        z = normal(262144, 16)
        return common.passes(name, z, z)


class SimplexPeers(Timed):
    """Skipped where the peer is not installed."""

    param_names = ("peer",)
    params = (["entmax", "POT"],)

    def setup(self, peer):
        z = normal(262144, 16)
        try:
            import torch
            from entmax import sparsemax
            from ot.utils import proj_simplex
        except ImportError as error:
            raise NotImplementedError from error
        torch.set_num_threads(common.THREADS)
        tensor = torch.from_numpy(z)
        self.project = (
            (lambda: sparsemax(tensor)) if peer == "entmax" else lambda: proj_simplex(z.T)
        )

    def time_forward(self, peer):
        self.project()


class DoublyStochastic(Passes):
    param_names = ("shape", "backend")
    params = ([(16384, 4, 4), (256, 16, 16), (1, 1024, 1024)], BACKENDS)

    def make(self, shape, backend):
        z = normal(*shape)
        return common.passes("project_doubly_stochastic", z, z, backend=backend)


class History(Passes):
    param_names = ("operation", "backend")
    params = (["mix_history", "history_skip"], BACKENDS)

    def make(self, name, backend):
        x, *states = (normal(512, 4096, seed=seed) for seed in range(9))
        args = (states, normal(8)) if name == "mix_history" else (x, states, normal(8))
        return common.passes(name, x, *args, backend=backend)


class MatrixMixing(Passes):
    param_names = ("operation",)
    params = (["project_matrix_mixing", "mix_history_matrix"],)

    def make(self, name):
        weights, states = normal(256, 256, 4), [normal(2048, 256, seed=seed) for seed in range(4)]
        args = (weights, weights) if name.startswith("project") else (states[0], states, weights)
        return common.passes(name, *args)
