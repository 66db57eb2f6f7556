# Runs in the guest at each boot: first on dbus-broker, then, still installed, on dbus-daemon.
# The package's checks have a guest of their own, and one boot.
cd /share/checks || exit
eval "set -- $(cat /share/arguments)"
export HOME=/root

check() {
    broker=$1
    shift
    echo "=== On $broker"
    BROKER=$broker python3 -B -m pytest -p no:cacheprovider --verbose --tb=short "$@"
    # 5: the arguments select nothing at this boot.
    case $? in 0 | 5) touch "/share/$broker.passed" ;; esac
    journalctl --boot >"/share/$broker.journal"
}

if [ -d /share/packages ]; then
    check dbus-broker "$@" test_package.py
elif [ -L /etc/systemd/system/dbus.service ]; then
    check dbus-broker "$@" test_install.py test_service.py test_links.py test_gpus.py \
        test_doctor.py test_batch.py test_sharing.py test_mount.py
    rm /etc/systemd/system/dbus.service
    sync
    systemctl reboot --force --force
else
    check dbus-daemon "$@" test_service.py test_uninstall.py
fi
