"""Programs keep working: a name or an argument here may be added to, and never taken away."""

import inspect
import pickle
from pathlib import Path

import mhc_np
from mhc_np import diagnostics, relatives, verify

PINNED = Path(__file__).parent / "data" / "public_interface.txt"


def signatures():
    for module in (mhc_np, diagnostics, relatives, verify):
        for name in module.__all__:
            value, text = getattr(module, name), f"{module.__name__}.{name}"
            if callable(value):
                signature = inspect.signature(value)
                bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
                text += str(inspect.Signature(bare))
            yield text


def test_names_and_signatures_are_as_pinned():
    assert list(signatures()) == PINNED.read_text().splitlines()


def test_functions_parameters_and_conventions_can_be_sent_to_workers():
    for name in set(mhc_np.__all__) - {"CONVENTIONS", "diagnostics"}:
        assert pickle.loads(pickle.dumps(getattr(mhc_np, name))) is getattr(mhc_np, name)
    sent = mhc_np.CONVENTIONS["glm5"], mhc_np.init_params(2, 3, rng=0)
    convention, params = pickle.loads(pickle.dumps(sent))
    assert (convention, params.weight.tobytes()) == (sent[0], sent[1].weight.tobytes())
