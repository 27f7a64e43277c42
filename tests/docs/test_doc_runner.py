"""The runner notices what goes stale, and skips nothing that it does not know."""

import pytest
from support.doc_pages import anchors_of
from support.doc_runner import run_page


def follow(folder, text):
    page = folder / "page.md"
    page.write_text(text)
    return run_page(page, folder)


def fenced(kind, text):
    return f"```{kind}\n{text}\n```\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (fenced("bash", "ls"), "a block must be one of"),
        (fenced("", "ls"), "a block must be one of"),
        ("    indented()\n", "a block must be one of"),
        ("- In a list:\n\n  ```python\n  1 / 0\n  ```\n", "page.md:3: division by zero"),
        (fenced("python", "gr.load('s3://bucket/run')"), "no other machine"),
        (fenced("python", "print(1)") + fenced("text", "2"), "the page shows"),
        (fenced("pycon", ">>> 1 + 1\n3"), "Expected"),
        (fenced("text", "head$ gymreplay record pong"), "is never run"),
        (fenced("yaml", "buffer: {capacty: 5}"), "did you mean capacity"),
        (fenced("yaml", "env: CartPole-v1\nwrappers: [absent:Wrapper]"), "needs the module"),
        (fenced("console", "$ gymreplay --version\ngymreplay 0"), "the page shows"),
        (fenced("console", "$ make test\nall passed"), "show no output"),
        (fenced("sh", "curl localhost"), "does not know the program"),
        (fenced("sh", "ls && ls"), "does not know the shell's &&"),
        (fenced("sh", "cat absent"), "absent"),
        (fenced("sh", "gymreplay info absent"), "exits with 2"),
        (fenced("sh", "gymreplay view absent"), "exits with 2"),
        (fenced("sh", "gymreplay record cartpole run.engine=ray run.adress=auto"), "run.adress"),
        (fenced("sh", "gymreplay record cartpole run.engine=ray --resum"), "--resum"),
        (fenced("sh", "make absent"), "has no absent"),
        (fenced("sh", 'pip install ".[atari,absent]"'), "no extra absent"),
        (fenced("sh", "ray start --absent"), "no flag --absent"),
        (fenced("sh", "python examples/absent.py"), "there is no examples/absent.py"),
        (fenced("sh", "python examples/dqn.py agent.absent=1"), "has no agent.absent"),
        (fenced("sh", "python -m benchmarks.kills --absent"), "does not take --absent"),
    ],
    ids=lambda value: value[:32],
)
def test_a_wrong_block_fails(tmp_path, text, message):
    with pytest.raises(AssertionError, match=message):
        follow(tmp_path, text)


def test_blocks_share_names_and_files(tmp_path):
    page = fenced("python", "# first.py\nx = 1") + fenced("sh", "cat first.py > second.py")
    page += fenced("python", "with open('second.py') as file:\n    y = x, file.read()")
    assert follow(tmp_path, page)["y"] == (1, "# first.py\nx = 1\n")


def test_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `run` and `a.b_c`\n## Ape-X, again\n## Ape-X, again\n```sh\n# not one\n```")
    assert anchors_of(page) == {"run-and-ab_c", "ape-x-again", "ape-x-again-1"}
