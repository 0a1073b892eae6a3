"""No text of a user's, from an exception, a file or a path, can steer the terminal."""

import json

import pytest

from mhc_np import verify
from mhc_np.cli import main

HOSTILE = "a\x1b[2J\x07\x9b\u202eb"
ESCAPED = r"a\x1b[2J\x07\x9b\u202eb"
VECTORS = ["--convention", "plain", "--op", "sinkhorn", "--cases", "mild"]


def assert_escaped(text):
    assert ESCAPED in text
    assert text.replace("\n", "").isprintable()


def raises(z):
    raise RuntimeError(HOSTILE)


def test_a_ports_exception_in_a_report_and_in_its_saved_failure(tmp_path, capsys):
    report = verify.check("sinkhorn", raises, convention="plain", cases=["mild"])
    assert_escaped(str(report))
    assert HOSTILE in json.loads(report.to_json())["faults"][0]["message"]
    report.save(tmp_path)
    assert main(["verify", str(tmp_path)]) == 1
    assert_escaped(capsys.readouterr().out)


def test_a_ports_exception_in_an_error():
    with pytest.raises(ValueError, match="never ran") as raised:
        verify.identify("sinkhorn", raises, cases=["mild"])
    assert_escaped(str(raised.value))


def test_the_name_of_a_case(tmp_path, capsys):
    verify.check("sinkhorn", lambda z: z, convention="plain", cases=["mild"]).save(tmp_path)
    path = tmp_path / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["cases"][0]["name"] = HOSTILE
    path.write_text(json.dumps(manifest))
    assert main(["verify", str(tmp_path)]) == 1
    assert_escaped(capsys.readouterr().out)


def test_a_path_and_an_argument(tmp_path, capsys):
    assert main(["vectors", str(tmp_path / HOSTILE), *VECTORS]) == 0
    assert_escaped(capsys.readouterr().out)
    assert main(["verify", str(tmp_path / HOSTILE / "absent")]) == 2
    assert_escaped(capsys.readouterr().err)
    with pytest.raises(SystemExit):
        main(["demo", HOSTILE])
    assert_escaped(capsys.readouterr().err)
