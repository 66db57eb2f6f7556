"""Reading the file of `syncctl run --each`."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from syncd.errors import InvalidInput
from syncd.tools.run import lines
from syncd.tools.run.lines import read_commands


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "jobs").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_commands(tmp_path / "jobs")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_as_editors_save_them(read, encoding):
    commands = read("# sweep\r\n\r\n  echo größe # 1 \r\necho \\\\".encode(encoding))
    assert [(each.line, each.text) for each in commands] == [
        (3, "echo größe # 1"),
        (4, "echo \\\\"),
    ]


def test_a_code_page_must_be_named_and_its_bytes_are_not_recoded(read, monkeypatch):
    with pytest.raises(InvalidInput, match="line 2: not utf-8"):
        read(b"true\r\n cat caf\xe9\r\n")
    monkeypatch.setenv("SYNCD_ENCODING", "latin1")
    _, command = read(b"true\r\n cat caf\xe9\r\n")
    assert (command.text, command.data) == ("cat café", b"cat caf\xe9")
    assert read("cat café".encode("utf-16"))[0].data == "cat café".encode()
    monkeypatch.setenv("SYNCD_ENCODING", "932")
    with pytest.raises(InvalidInput, match="half of a character"):
        read("echo ポ".encode("cp932"))


def test_keys_survive_editing_and_tell_repeats_apart(read):
    before = [each.key for each in read("a\nb\na\n")]
    after = [each.key for each in read("new\n\nb\na\na\na\n")]
    assert len(set(before)) == 3
    assert [after[2], after[1], after[3]] == before
    assert len(set(after)) == 5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("true\ntrain \\\n  --fast\n", "line 2: ends in a backslash"),
        ("x" * 2**17, "line 1: longer than the limit of 128 KiB"),
        ("true\n" * 4, "more than 3 commands"),
    ],
    ids=["continued", "long", "many"],
)
def test_a_bad_file_is_refused_whole(read, monkeypatch, content, cause):
    monkeypatch.setattr(lines, "MAX_COMMANDS", 3)
    with pytest.raises(InvalidInput, match=cause):
        read(content)


@pytest.mark.parametrize(
    "line",
    [
        "export LR=0.5",
        "cd exp",
        "cd 'my exp' || exit 1  # here",
        "A=1 B=$(date +%s); export A",
        "export ROOT=$(dirname $(pwd)) N=$((1 + 2))",
        "SEEDS=(1 2) EMPTY=",
        "source .venv/bin/activate",
        "conda activate lab && set -e",
        'eval "$(conda shell.bash hook)"',
        'eval "$(micromamba shell hook -s bash)" && micromamba activate lab',
        "exec > log 2>&1",
        "exec &> >(tee -a log)",
        "trap 'rm -f scratch; exit' EXIT INT",
        'train() { python train.py --lr "${1}"; }',
        "function train { ./train.sh; }",
    ],
)
def test_a_line_that_only_changes_its_own_shell_is_refused(read, line):
    with pytest.raises(InvalidInput, match="line 2: only changes its own shell"):
        read(f"true\n{line}\n")
    assert read(f"{line.partition('#')[0]}; ./train.sh")


def test_a_subshell_that_ends_in_a_job_is_refused(read):
    with pytest.raises(InvalidInput, match="line 1: a subshell ends in `&`"):
        read("(cd exp && ./train.sh >log 2>&1 & ); true")
    assert len(read("(cd exp && ./train.sh) &\necho '(a &)' \"(b &)\" \\&\\) # (c &)")) == 2


def test_a_command_that_starts_like_a_setting_is_accepted(read):
    assert len(read("LR=0.5 ./train.sh\n./train.sh\nsetup\nset >variables\ncd x && make")) == 5
    assert len(read('eval "$(./next-job)"\neval "$JOB"\nexec ./train.sh >log\nexec >log ./a')) == 4
    assert len(read("f() { ./train.sh; }; { f; }\nf() { ./train.sh ${1}; } && f 1")) == 2


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(content=st.binary() | st.text().map(str.encode))
def test_any_bytes_give_commands_or_an_error(read, content):
    try:
        commands = read(content)
    except InvalidInput:
        return
    assert all(each.text and not {"\0", "\n"} & set(each.text) for each in commands)
