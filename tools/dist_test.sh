#!/usr/bin/env bash
usage="usage: $0 CONFIG CHECKPOINT GPUS [test.py's flags]"
exec bash "$(dirname "$0")/launch.sh" test.py "${3:?$usage}" "$1" "$2" "${@:4}"
