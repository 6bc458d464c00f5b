#!/usr/bin/env bash
# Create or update .venv: on top of a sourced ROS 2 or a Jetson's packages (mode `system`), or else
# with ROS 2 Jazzy from wheels (mode `wheels`).
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
inputs=(.python-version setup.py tools/{setup.sh,keep_system.py,ros_wheels.txt,build_vision_msgs.py})

# Print the ABI tag of the interpreter $1, such as cpython-314-x86_64-linux-gnu, if it runs.
get_abi() { "$1" -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))' 2>/dev/null; }

# Print the mode of the existing .venv, or nothing if it is missing or cannot run pip.
get_venv_mode() {
  .venv/bin/python -c 'import pip' 2>/dev/null || return 0
  if grep -q '^include-system-site-packages = true' .venv/pyvenv.cfg; then
    echo system
  else
    echo wheels
  fi
}

is_up_to_date() {
  [[ $venv_mode == "$mode" && -e .venv/ready ]] &&
    [[ -z $(find "${inputs[@]}" -newer .venv/ready) ]]
}

if [[ -n ${ROS_DISTRO:-} ]] || is_jetson; then
  mode=system
elif [[ $(uname -sm) == "Linux x86_64" ]]; then
  mode=wheels
else
  fail "ROS wheels exist only for x86-64 Linux, not for $(uname -sm)." \
    "Source ROS 2 first, or run 'pip install .' to use the package without ROS."
fi

venv_mode=$(get_venv_mode)
if [[ $mode == wheels && $venv_mode == system && -e .venv/constraints.txt ]]; then
  # A built workspace runs from this .venv, so a shell without ROS must not replace it.
  fail ".venv was created for a sourced ROS 2, and none is sourced now." \
    "Source it, or delete .venv to use ROS from wheels."
fi
# An interpreter that PYTHON selected earlier stays in use for as long as .venv is up to date.
if [[ -z ${ROS_DISTRO:-} && -z ${PYTHON:-} ]] && is_up_to_date; then
  exit 0
fi
python=$(bash tools/find_python.sh)
if [[ $(get_abi .venv/bin/python) != "$(get_abi "$python")" ]]; then
  venv_mode=
fi
if is_up_to_date; then
  exit 0
fi

"$python" tools/check_prerequisites.py "$mode"
if [[ $venv_mode != "$mode" ]]; then
  if [[ -e .venv/pyvenv.cfg ]]; then
    echo "Replacing .venv, which is broken or was created for another Python or ROS installation."
    rm -rf .venv
  fi
  if [[ $mode == system ]]; then
    "$python" -m venv --system-site-packages .venv
  else
    "$python" -m venv .venv
  fi
fi
rm -f .venv/ready
touch .venv/COLCON_IGNORE

echo "Installing into .venv with $(.venv/bin/python --version). A first run downloads several GB."
install=(.venv/bin/python -m pip install --quiet --editable '.[dev]')
if [[ $mode == system ]]; then
  .venv/bin/python tools/keep_system.py >.venv/constraints.txt
  "${install[@]}" --constraint .venv/constraints.txt
else
  "${install[@]}" --requirement tools/ros_wheels.txt
  .venv/bin/python tools/build_vision_msgs.py
fi
touch .venv/ready
