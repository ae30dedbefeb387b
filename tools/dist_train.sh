#!/usr/bin/env bash
usage="usage: $0 CONFIG GPUS [train.py's flags]"
exec bash "$(dirname "$0")/launch.sh" train.py "${2:?$usage}" "$1" "${@:3}"
