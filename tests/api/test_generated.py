"""Generated files are committed, and must not drift from what they are made of."""

from tools.generate import CHART, ROOT, generated_files


def test_generated_files_are_up_to_date():
    files = dict(generated_files())
    stale = [str(path) for path, text in files.items() if not path.exists() or path.read_text() != text]
    assert not stale, "run `make generate`"
    folders = (ROOT / "crds", CHART / "files/crds", CHART / "files/dashboards")
    assert {path for folder in folders for path in folder.iterdir()} <= files.keys()
