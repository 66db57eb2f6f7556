"""Replaying a report, and searching one for secrets."""

import base64
import zipfile

import pytest

from syncd.simulator.demo import replay_environment
from syncd.simulator.reports import read_report
from tests.support.daemons import PROGRAMS, run


@pytest.fixture
def replayed(tmp_path):
    """Runs syncctl beside a report's devices. Gives its result, and the calls that it lacked."""

    async def replay(file, *arguments, **options):
        notes = []
        async with replay_environment(read_report(file), notes.append) as environment:
            environment["XDG_STATE_HOME"] = tmp_path / "maintainer"
            command = (PROGRAMS / "syncctl", *arguments)
            return await run(*command, env=environment, check=False, **options), notes[1:]

    return replay


def encodings(secret):
    if isinstance(secret, str):
        forms = [secret.encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")]
        # A legacy session's password token.
        forms += [bytes(byte ^ key for byte in forms[1]) for key in range(1, 256)]
    else:
        forms = [secret]
    for form in forms:
        yield from (form, form.hex().encode())
        yield from (base64.b64encode(bytes(shift) + form)[4:-4] for shift in range(3))


def leaked(file, secrets):
    with zipfile.ZipFile(file) as archive:
        everything = file.read_bytes() + b"".join(map(archive.read, archive.namelist()))
    everything = everything.lower()
    return [
        secret
        for secret in secrets
        if any(len(form) > 7 and form.lower() in everything for form in encodings(secret))
    ]
