"""Programs keep working: a name or an argument here may be added to, and never taken away."""

import inspect
import pickle
import re
from pathlib import Path

import mhc_np
from mhc_np import bench, diagnostics, relatives, verify
from support.processes import python

PINNED = Path(__file__).parent / "data" / "public_interface.txt"


def signatures():
    for module in (mhc_np, diagnostics, relatives, verify, bench):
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


def test_the_frameworks_are_imported_on_use_and_say_how_to_install_them():
    printed = python("""
        import sys
        sys.modules["torch"] = sys.modules["jax"] = None
        import mhc_np.frameworks.functions
        for name in ("torch", "jax"):
            try:
                getattr(mhc_np.frameworks, name)
            except ImportError as error:
                print(error)
    """)
    assert re.findall(r'pip install "\.\[(\w+)\]"', printed) == ["torch", "jax"]
