#!/bin/sh
# Usage: packages.sh missing|install GROUP...
# Prints or installs the packages of those groups in packages.txt that this machine lacks.
set -eu

is_present() {
    case $1 in
    command) command -v "$2" ;;
    header) echo "#include <$2>" | ${CC:-cc} ${CPPFLAGS:-} -E - ;;
    library) test -f "$(${CC:-cc} -print-file-name="$2")" ;;
    fuzzer) test -f "$("$2" -print-runtime-dir)/libclang_rt.fuzzer-$(uname -m).a" ;;
    module) python3 -c "import $2" ;;
    esac >/dev/null 2>&1
}

missing_packages() {
    while read -r group package probe what; do
        case " $* " in
        *" $group "*) is_present "$probe" "$what" </dev/null || printf '%s ' "$package" ;;
        esac
    done <"$(dirname "$0")/packages.txt"
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "Install your system's equivalents of these Debian packages, then try again: $*" >&2
        exit 1
    fi
    if [ "$(id -u)" != 0 ] && ! command -v sudo >/dev/null; then
        echo "There is no sudo here. Run this as root, then try again: apt-get install $*" >&2
        exit 1
    fi
    echo "Installing $*"
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@"
}

action=$1
shift
missing=$(missing_packages "$@")
if [ "$action" = missing ]; then
    echo "${missing% }"
elif [ -n "$missing" ]; then
    install_packages $missing
fi
