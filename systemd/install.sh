#!/bin/sh
# Installs blepos from this checkout as a service, or upgrades it.
set -eu

usage="usage: install.sh [--root DIR]

Installs or upgrades blepos, and restarts it. It never overwrites your files in /var/lib/blepos
or /etc/blepos.

  --root DIR  install under DIR instead of /, and start nothing

PYTHON names the interpreter. By default it is the system's Python 3.15, or else one that uv
downloads into /opt/blepos-runtime. SYSTEMCTL names the command that restarts the service, even
with --root."

fail() {
    echo "install.sh: $2" >&2
    exit "$1"
}

root=
case "$#:${1-}" in
0:) ;;
1:-h | 1:--help)
    echo "$usage"
    exit
    ;;
2:--root)
    # An unset variable in the caller's script must not mean the real root.
    [ -n "$2" ] || fail 2 "--root is empty; name a folder"
    root=$(realpath -m -- "$2")
    ;;
*) fail 2 "$usage" ;;
esac

here=$(dirname "$(realpath "$0")")
python_version=3.15
venv=$root/opt/blepos # a symbolic link to the active environment in $runtime
runtime=$root/opt/blepos-runtime
unit=$root/etc/systemd/system/blepos.service
systemctl=${SYSTEMCTL-}
[ -n "$root" ] || systemctl=${systemctl:-systemctl}
etc=$root/etc/blepos
state=$root/var/lib/private/blepos

[ -n "$root" ] || [ "$(id -u)" = 0 ] || fail 2 "this needs root; use sudo, or --root DIR"
# Not uname: the 32-bit Raspberry Pi OS may run on a 64-bit kernel.
[ "$(getconf LONG_BIT)" = 64 ] ||
    fail 1 "this system is 32-bit, and SciPy has no wheel for it; use the 64-bit Raspberry Pi OS"

# The service's user owns none of these files, and has to read them.
umask 022

# Prints the real path of interpreter $1 if the service can use it. ProtectHome= hides /home and
# /root from the service.
resolve_python() {
    "$1" -c '
import ensurepip, os, sys
path = os.path.realpath(sys.executable)
if sys.version_info < tuple(map(int, sys.argv[1].split("."))) or path.startswith(("/home/", "/root/")):
    sys.exit(1)
print(path)' "$python_version" 2>/dev/null
}

# Prints the path of an interpreter that uv manages. If uv is not on PATH, it comes from PyPI.
download_python() {
    if ! uv=$(command -v uv); then
        uv=$runtime/uv/bin/uv
        python3 -m venv --clear "$runtime/uv" >&2 &&
            "$runtime/uv/bin/python" -m pip install --quiet --no-cache-dir \
                --disable-pip-version-check --only-binary :all: uv >&2 || return
    fi
    export UV_PYTHON_INSTALL_DIR="$runtime/python" UV_NO_CACHE=1
    "$uv" python install --no-bin "$python_version" >&2 &&
        "$uv" python find --managed-python --system --no-project "$python_version"
}

if [ -n "${PYTHON-}" ]; then
    python=$(resolve_python "$PYTHON") ||
        fail 1 "PYTHON=$PYTHON is not Python $python_version or later with venv, outside /home and /root; correct or unset it"
else
    python=$(resolve_python "python$python_version" || resolve_python python3 || download_python) ||
        fail 1 "uv could not provide Python $python_version; install python3-venv and check the network, or set PYTHON"
fi

# Runs at any exit before the installation is complete, and restores the previous one.
roll_back() {
    if [ -e "$backup/blepos" ] || [ -L "$backup/blepos" ]; then
        rm -f "$venv"
        mv -T "$backup/blepos" "$venv"
    elif [ "$venv" -ef "$environment" ]; then
        rm "$venv"
    fi
    [ ! -e "$backup/blepos.service" ] || mv "$backup/blepos.service" "$unit"
    rm -rf "$environment"
    if [ -n "$needs_restart" ]; then
        "$systemctl" daemon-reload
        "$systemctl" reset-failed blepos.service || true
        "$systemctl" restart blepos.service
    fi
}

# A virtual environment keeps its interpreter and cannot be moved, so each run builds a new one.
mkdir -p "$runtime"
environment=$(mktemp -d "$runtime/environment.XXXXXX")
chmod 755 "$environment"
backup=$environment/previous
needs_restart=
trap roll_back EXIT
trap 'exit 1' HUP INT TERM

# The code comes first, so that a failed download leaves the rest as it was.
"$python" -m venv "$environment"
# Wheels only: compiling SciPy is too much for a Pi.
"$environment/bin/python" -m pip install --quiet --no-cache-dir --disable-pip-version-check \
    --only-binary :all: "$(dirname "$here")" ||
    fail 1 "pip failed; mend what it reports above, and run this again"
"$environment/bin/blepos" --version >/dev/null ||
    fail 1 "the new blepos does not run, so nothing was changed; see the error above"
mkdir -p "$root/usr/local/bin"
ln -sfn ../../../opt/blepos/bin/blepos "$root/usr/local/bin/blepos"

# As systemd lays it out for a dynamic user. Finding the folder to be root's, it hands all in it
# to that user at the first start.
mkdir -p "$root/etc" "$root/var/lib"
for folder in "$etc" "$root/var/lib/private" "$state"; do
    [ -d "$folder" ] || install -d -m 700 "$folder"
done
exists() { [ -e "$1" ] || [ -L "$1" ]; }
exists "$root/var/lib/blepos" || ln -s private/blepos "$root/var/lib/blepos"
exists "$etc/mqtt.password" || install -m 600 /dev/null "$etc/mqtt.password"
exists "$state/blepos.toml" ||
    install -m 600 -o "$(stat -c %u "$state")" "$here/blepos.toml" "$state/blepos.toml"

mkdir "$backup"
[ ! -e "$unit" ] || cp -p "$unit" "$backup/blepos.service"
if exists "$venv"; then
    if [ -n "$systemctl" ] && "$systemctl" --quiet is-active blepos.service; then
        needs_restart=yes
    fi
    mv -T "$venv" "$backup/blepos"
fi
ln -s "blepos-runtime/${environment##*/}" "$venv"

install -D -m 644 "$here/blepos.service" "$unit"
systemctl --quiet --root="${root:-/}" enable blepos.service
start_failed=
if [ -n "$systemctl" ]; then
    "$systemctl" daemon-reload
    "$systemctl" restart blepos.service || start_failed=yes
fi
[ -z "$start_failed" ] || [ -z "$needs_restart" ] ||
    fail 1 "the new blepos did not start, so the previous one is restored; see why with: journalctl -u blepos -e"

trap - EXIT
rm -rf "$backup"
for directory in "$runtime"/environment.*; do
    [ "$directory" = "$environment" ] || rm -rf "$directory"
done
[ -z "$start_failed" ] ||
    fail 1 "blepos is installed, but did not start; see why with: journalctl -u blepos -e"
echo "blepos is installed. Its configuration is $root/var/lib/blepos/blepos.toml"
