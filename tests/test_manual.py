import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def run_example(page):
    exec(re.search(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)[1], {})


def test_the_merging_example_runs(capsys):
    run_example("supermodel.md")
    assert capsys.readouterr().out == "torch.Size([5, 10])\n"


def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for page in ("commands.md", "files.md"):
        run_example(page)
    _, predictions, *networks = capsys.readouterr().out.splitlines()
    assert predictions == "[0 1 2 3 4]"
    assert [float(line.split()[-1]) > 0.93 for line in networks] == [True]
