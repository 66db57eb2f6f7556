# Installing on this machine, building the Debian package, and proving both in a guest.
# The Makefile includes this.

INSTALL_DIR = /opt/syncd
BINDIR = /usr/local/bin
PACKAGE = .
# Not the python3 on PATH, which may lie in a home folder that the service cannot enter.
SYSTEM_PYTHON = /usr/bin/python3

PROGRAMS := syncd syncctl
# Marks an environment that `install` made, which `uninstall` may therefore delete.
OURS = $(INSTALL_DIR)/.made-by-make-install
# `install` runs it twice, since by itself pip keeps another build of the same version.
PIP_INSTALL = "$(INSTALL_DIR)/bin/python" -m pip install --quiet

.PHONY: install uninstall deb test-system as-root room-to-install

as-root:
	@[ "$$(id -u)" = 0 ] || { echo "This needs root: sudo make $(MAKECMDGOALS)" >&2; exit 1; }

# An environment made in a folder such as /usr would take over the Python that is there.
room-to-install:
	@[ ! -e /usr/lib/syncd/.made-by-make-deb ] || { \
		echo "The Debian package syncd is installed. Upgrade it with a package from" \
			"\`make deb\`, or first run \`sudo apt remove syncd\`." >&2; exit 1; }
	@case "$(INSTALL_DIR)" in /*) ;; *) echo "INSTALL_DIR must be an absolute path." >&2; exit 1;; esac
	@[ -e "$(OURS)" ] || [ -e "$(INSTALL_DIR)/pyvenv.cfg" ] || \
		[ -z "$$(ls -A "$(INSTALL_DIR)" 2>/dev/null)" ] || { \
		echo "$(INSTALL_DIR) holds other files. Set INSTALL_DIR to a new folder." >&2; exit 1; }
	@for link in $(PROGRAMS:%="$(BINDIR)/%"); do \
		[ -L "$$link" ] || [ ! -e "$$link" ] || { \
		echo "$$link would be overwritten. Move it away, or set BINDIR." >&2; exit 1; }; \
	done

install: as-root room-to-install
	@.ci/system-packages install || true
	@"$(SYSTEM_PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "syncd needs Python 3.11 or later: sudo make install SYSTEM_PYTHON=PATH" >&2; exit 1; }
	umask 022; [ -e "$(INSTALL_DIR)" ] || install -D -m 644 /dev/null "$(OURS)"
	umask 022; "$(INSTALL_DIR)/bin/python" -c 'import pip' 2>/dev/null || \
		"$(SYSTEM_PYTHON)" -m venv "$(INSTALL_DIR)"
	umask 022; $(PIP_INSTALL) --force-reinstall --no-deps "$(PACKAGE)"
	umask 022; $(PIP_INSTALL) "$(PACKAGE)"
	umask 022; "$(INSTALL_DIR)/bin/syncd" install
	umask 022; mkdir -p "$(BINDIR)"
	ln -sf $(PROGRAMS:%="$(INSTALL_DIR)/bin/%") "$(BINDIR)"

uninstall: as-root
	[ ! -e "$(INSTALL_DIR)/bin/syncd" ] || "$(INSTALL_DIR)/bin/syncd" uninstall
	@for program in $(PROGRAMS); do \
		[ "$$(readlink "$(BINDIR)/$$program")" != "$(INSTALL_DIR)/bin/$$program" ] || \
			rm -v "$(BINDIR)/$$program"; \
	done
	[ ! -e "$(OURS)" ] || rm -r "$(INSTALL_DIR)"

VERSION = $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' syncd/__init__.py)
DEB_SOURCES = CHANGELOG.md CONTRIBUTING.md LICENSE README.md dbus debian docs pyproject.toml syncd
DEB_SOURCES += systemd tests/formats/README.md
BUILT = $${SOURCE_DATE_EPOCH:+-d @$$SOURCE_DATE_EPOCH}

# The version ends with the time, since apt may take another build of one version as installed.
# It builds in a copy, since dpkg-buildpackage writes both into the source and beside it.
deb:
	@.ci/system-packages deb
	rm -rf build/deb dist/syncd_*.deb
	mkdir -p build/deb/syncd dist
	umask 022; cp -R --parents --no-preserve=mode $(DEB_SOURCES) build/deb/syncd
	find build/deb -name __pycache__ -prune -exec rm -r {} +
	cd build/deb/syncd && chmod +x debian/rules && \
		printf 'syncd (%s) unstable; urgency=medium\n\n  * %s\n\n -- %s  %s\n' \
		"$(VERSION)+$$(date -u $(BUILT) +%Y%m%d.%H%M%S)" \
		"CHANGELOG.md lists the changes, with each upgrade step." \
		"$$(sed -n 's/^Maintainer: //p' debian/control)" \
		"$$(date -R $(BUILT))" >debian/changelog
	umask 022; cd build/deb/syncd && MAKEFLAGS= dpkg-buildpackage --build=binary --no-sign
	cp build/deb/syncd_*.deb dist
	@echo "To install it: sudo apt install" ./dist/syncd_*.deb

# PARTS is install, package or both. CHECKS holds arguments for pytest, such as CHECKS='-k serial'.
PARTS = install package
test-system: as-root setup
	@.ci/system-packages guest
	$(VENV)/bin/python -m tests.system_guest '$(PARTS)' $(CHECKS)
