#!/usr/bin/env bash
# Print the path of the interpreter for .venv. In order of precedence: $PYTHON, the Python of a
# sourced ROS 2, a Jetson's system Python, and the version in .python-version, which uv downloads
# if it is not installed.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
required_version=$(<.python-version)

# Run the statement $2 in the interpreter $1 and, if it succeeds, print the real executable: neither
# a version manager's shim nor a link in a virtual environment.
resolve_python() {
  "$1" -c "import os, sys; ${2:-pass}; print(os.path.realpath(sys._base_executable))" 2>/dev/null
}

# Print the first interpreter on PATH that has one of the names $2... and runs the statement $1.
search_path() {
  local candidate
  while read -r candidate; do
    resolve_python "$candidate" "$1" && return
  done < <(type -ap "${@:2}")
  return 1
}

# As search_path for python3, outside the repository, where shims ignore its .python-version.
search_default_python() { (cd / && search_path "$1" python3); }

find_ros_python() {
  search_default_python 'import rclpy' ||
    fail "ROS 2 $ROS_DISTRO is sourced, but no python3 on PATH can import rclpy." \
      "Source its setup.bash again, or name its interpreter: make setup PYTHON=/path/to/python3"
}

download_python() {
  local uv=uv bootstrap_python
  echo "Python $required_version is not on PATH. Getting it with uv." >&2
  if ! command -v uv >/dev/null; then
    bootstrap_python=$(search_default_python 'import ensurepip') || return
    uv_directory=$(mktemp -d)
    trap 'rm -rf "$uv_directory"' EXIT
    "$bootstrap_python" -m venv "$uv_directory" >&2 || return
    "$uv_directory/bin/python" -m pip install --quiet --only-binary :all: uv >&2 || return
    uv=$uv_directory/bin/uv
  fi
  # --system excludes .venv itself. --no-bin leaves the user's PATH as it is.
  "$uv" python find --system --no-project "$required_version" 2>/dev/null || {
    "$uv" python install --no-bin "$required_version" >&2 &&
      "$uv" python find --system --no-project "$required_version"
  }
}

if [[ -n ${PYTHON:-} ]]; then
  resolve_python "$PYTHON" || fail "PYTHON=$PYTHON is not a working Python 3 interpreter."
elif [[ -n ${ROS_DISTRO:-} ]]; then
  find_ros_python
elif is_jetson; then
  resolve_python /usr/bin/python3
else
  version_check="assert sys.version.startswith('$required_version.')"
  search_path "$version_check" "python$required_version" python3 || download_python ||
    fail "Python $required_version is not installed, and uv could not provide it." \
      "Install it in one of these ways, then run make setup again:" \
      "  uv python install $required_version   (get uv: https://docs.astral.sh/uv/)" \
      "  sudo apt-get install python$required_version-venv python$required_version-dev   (where the distribution has it)" \
      "  conda create -n hrldet -c conda-forge python=$required_version && conda activate hrldet" \
      "Or use an installed Python from 3.10 to $required_version: make setup PYTHON=python3.12"
fi
