"""One machine's life with the Debian package. Each check begins where the one before it ended."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from guest import (
    MANAGER,
    PATIENCE_SECONDS,
    attempt,
    file_holding,
    files_on_disk,
    manager_property,
    meanwhile,
    run,
    succeeds,
    unit_property,
)

PACKAGES = Path("/share/packages")
DROP_IN = Path("/etc/systemd/system/syncd.service.d/checks.conf")
TWO_CARDS = '[Service]\nEnvironment="POCL_DEVICES=basic pthread"\n'
HOLD = ("user", "pid", "why", "since", "until", "exited")
POLICY = "/usr/share/dbus-1/system.d/org.synce.Syncd1.conf"


@pytest.fixture(scope="module", autouse=True)
def installed():
    """In place of conftest's `make install`. Gives the files that were on the disk before."""
    run("useradd --create-home user; rm /var/lib/man-db/auto-update")
    DROP_IN.parent.mkdir()
    DROP_IN.write_text(TWO_CARDS)
    os.environ["SYNCCTL_DAEMON_TIMEOUT"] = "30"
    return files_on_disk()


def install(package):
    said = run(f"dpkg --install {PACKAGES / package} 2>&1")
    assert "not running as it should" not in said
    return said


def holders():
    run(f"busctl --timeout=120 call {MANAGER} Refresh")
    cards = json.loads(run("syncctl list --json", "user"))
    return [card["holder"] and {key: card["holder"][key] for key in HOLD} for card in cards]


def history():
    events = json.loads(run("syncctl history --json", "user"))
    return [(each["event"], each["why"]) for each in events]


@contextmanager
def both_cards_held():
    """One for a time, and one by a job that must outlast the block, and then end well."""
    run("syncctl reserve -d 0 --for 1h --why timed", "user")
    job = "runuser -u user -- syncctl run -d 1 --why job -- sh -c".split()  # noqa: SIM905
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*job, "echo started; cat"], cwd="/", **pipes) as process:
        assert process.stdout.readline() == b"started\n"
        before = holders()
        assert [holder["why"] for holder in before] == ["timed", "job"]
        yield
        assert holders() == before
        process.stdin.close()
        assert process.wait(PATIENCE_SECONDS) == 0
    assert holders() == [before[0], None]
    assert history() == [("grant", "timed"), ("grant", "job"), ("release", "job")]


def test_apt_installs_it_with_no_network_and_a_first_call_starts_the_daemon():
    said = run(f"apt-get install --yes {PACKAGES}/this.deb 2>&1")
    assert "not running as it should" not in said
    assert not succeeds("systemctl is-active syncd")
    run("syncctl wait --kind accelerator --timeout 120", "user")
    assert unit_property("syncd", "User") == "syncd"
    assert succeeds("systemctl is-active syncd")
    assert json.loads(run("syncctl doctor --json"))["healthy"]
    assert "--dry-run" in run("man syncd-install")


def test_a_users_pythonpath_does_not_replace_its_libraries(tmp_path):
    for library in ("numpy", "pydantic"):
        (tmp_path / f"{library}.py").write_text("raise ImportError")
    assert "pocl.icd: 1 device" in run(f"PYTHONPATH={tmp_path} syncctl doctor")


def test_the_other_ways_to_install_and_uninstall_leave_it_alone():
    before = files_on_disk()
    for command in ("syncd uninstall", "make -C /share install"):
        refusal = attempt(command)
        assert refusal.returncode and "sudo apt remove syncd" in refusal.stderr
    run("make -C /share uninstall")
    with meanwhile(f"mv {POLICY} /root", f"mv /root/*.conf {POLICY}"):
        assert "apt reinstall" in attempt("syncd install").stderr
    run("syncd install && systemctl is-active syncd")
    assert files_on_disk() == before


def test_an_upgrade_restarts_the_daemon_and_keeps_the_holds():
    with both_cards_held():
        install("next.deb")
        assert "+next" in manager_property("Version")


def test_configuring_it_obeys_policy_rc_d():
    configure = "/var/lib/dpkg/info/syncd.postinst configure 1"
    daemon = unit_property("syncd", "MainPID")
    with file_holding("/usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n") as policy:
        policy.chmod(0o755)
        run(configure)
    assert unit_property("syncd", "MainPID") == daemon
    run(configure)
    assert unit_property("syncd", "MainPID") not in (daemon, "0")


def test_removing_keeps_the_state_and_installing_again_finds_it(installed):
    run("systemctl enable --now syncd-exporter")
    holds, events = holders(), history()
    run("dpkg --remove syncd")
    assert not succeeds("pgrep --uid syncd,syncd-exporter")
    assert "org.synce" not in run("busctl list --activatable")
    assert {file for file in files_on_disk() - installed if file.startswith("/usr")} == set()

    install("this.deb")
    assert (holders(), history()) == (holds, events)
    assert succeeds("systemctl is-active syncd-exporter")


def test_purging_deletes_the_state_but_not_what_jobs_collected(installed):
    run("mkdir /etc/syncd /var/lib/syncd-batch; touch /etc/syncd/syncd.toml")
    run("touch /var/lib/syncd-batch/scans.csv")
    run("dpkg --purge syncd")
    assert run("find /var/lib /var/cache /run -maxdepth 1 -name syncd") == ""
    assert succeeds("test -e /var/lib/syncd-batch/scans.csv")
    assert files_on_disk() == installed


@pytest.mark.skipif(not (PACKAGES / "earlier.tar").exists(), reason="git lacks the earlier release")
def test_it_takes_over_from_make_install_of_the_earlier_release():
    run(f"tar -xf {PACKAGES}/earlier.tar -C /")
    DROP_IN.write_text(f"{TWO_CARDS}ExecStart=\nExecStart=/opt/syncd/bin/syncd\n")
    run("make -C /clone install PIP_INSTALL=true")
    recorded = json.loads(Path("/usr/share/syncd/installed.json").read_text())["files"]
    with meanwhile(f"echo >>{POLICY}", f"truncate -s -1 {POLICY}"):
        assert "was changed after" in attempt(f"dpkg --install {PACKAGES}/this.deb").stderr
    with both_cards_held():
        assert manager_property("Version") == 's "1.0.0"'
        assert "took over" in install("this.deb")
        version = run("dpkg-query --show --showformat='${Version}' syncd").partition("+")[0]
        assert manager_property("Version") == f's "{version}"'
    assert run("realpath $(command -v syncctl)") == "/usr/bin/syncctl"
    owned = run("dpkg-query --listfiles syncd").splitlines()
    assert {file for file in recorded if Path(file).exists()} <= set(owned)

    daemon = unit_property("syncd", "MainPID")
    assert attempt("make -C /clone install PIP_INSTALL=true").returncode
    run("make -C /clone uninstall")
    assert not Path("/opt/syncd").exists()
    assert unit_property("syncd", "MainPID") == daemon
    assert run("dpkg --verify syncd") == ""
    run("systemctl restart syncd")
    assert holders()[0]["why"] == "timed"
