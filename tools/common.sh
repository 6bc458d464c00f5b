# Functions that setup.sh and find_python.sh share.
# shellcheck shell=bash

fail() {
  printf '%s\n' "error: $1" "${@:2}" >&2
  exit 1
}

is_jetson() { [[ -e /etc/nv_tegra_release ]]; }
