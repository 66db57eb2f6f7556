# Every target does its own set-up, and can be run again without harm.

# The interpreter for a new environment; by default the system's.
PYTHON =
VENV = .venv
# Arguments for pytest, such as TESTS='tests/daemon -k unlock'.
TESTS =

.DEFAULT_GOAL := run
.PHONY: run test test-oldest lint bench fuzz setup bus-and-driver interfaces clean

run: bus-and-driver
	@$(VENV)/bin/syncd demo -- syncctl list

test: setup
	$(VENV)/bin/pytest -q -n auto --dist worksteal $(TESTS)

# The suite, in an environment of its own that has each lower bound of pyproject.toml exactly.
test-oldest:
	@mkdir -p build
	grep -oE '[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' >build/oldest.txt
	PIP_CONSTRAINT="$(CURDIR)/build/oldest.txt" $(MAKE) test VENV=build/oldest

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: setup
	$(VENV)/bin/pytest -q -rs --timeout 1800 -o python_files='bench_*.py' tests/benchmarks $(TESTS)

SECONDS_EACH = 30
fuzz: setup
	$(VENV)/bin/pip install --quiet atheris
	$(VENV)/bin/python -m tests.fuzz $(SECONDS_EACH) $(TARGETS)

interfaces: setup
	$(VENV)/bin/python -m tests.daemon.test_interface_xml

# A test skips if its package cannot be had.
setup: $(VENV)/.ready-to-develop
	@.ci/system-packages test || true
	@$(MAKE) -s bus-and-driver
	@[ -e /usr/sbin/sshd ] || [ -e $(VENV)/bin/sshd ] || [ "$$(id -u)" != 0 ] || \
		.ci/unpack $(VENV) openssh-server /usr/sbin/sshd || true
	@[ -e $(VENV)/system/usr/bin/sbatch ] || [ "$$(id -u)" != 0 ] || \
		.ci/unpack $(VENV) slurm-wlm || true
	@[ -e $(VENV)/bin/promtool ] || \
		.ci/unpack $(VENV) prometheus /usr/bin/prometheus /usr/bin/promtool || true

bus-and-driver: $(VENV)/.ready-to-run
	@command -v dbus-daemon >/dev/null || [ -e $(VENV)/bin/dbus-daemon ] || \
		.ci/system-packages bus || .ci/unpack $(VENV) dbus-daemon /usr/bin/dbus-daemon
	@$(VENV)/bin/python -c 'import syncd.opencl.drivers as d; exit(not d.find_drivers())' || \
		.ci/system-packages driver || $(VENV)/bin/pip install --quiet 'pyopencl[pocl]'

$(VENV)/bin/pip:
	@.ci/make-venv $(VENV) $(PYTHON)

$(VENV)/.ready-to-run: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	@touch $@

$(VENV)/.ready-to-develop: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.ready-to-run

clean:
	rm -rf $(VENV) build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

include system.mk
