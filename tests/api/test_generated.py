"""What is generated from the models is committed, and must not drift from them."""

from pathlib import Path

from oarlock.api.generate import generated_files

ROOT = Path(__file__).parents[2]


def test_generated_files_match_the_models():
    files = generated_files()
    stale = [
        str(path) for path, text in files.items() if not (ROOT / path).exists() or (ROOT / path).read_text() != text
    ]
    assert not stale, "run `python -m oarlock.api.generate`"
    assert {path.relative_to(ROOT) for path in (ROOT / "crds").iterdir()} <= files.keys()
